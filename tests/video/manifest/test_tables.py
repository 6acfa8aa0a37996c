"""JSON, Parquet, data frames, Arrow tables and dicts."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest

import dali_lifecycle as dl
from dali_lifecycle.video.manifest.row import MAX_ROWS

from .conftest import column, named

ROWS = [
    {"file": "a.mp4", "label": "run", "text": "12", "n": 1, "x": 0.5, "ok": True, "at": [1, 2]},
    {"file": "b.mp4", "label": None, "text": None, "n": 2, "x": None, "ok": False, "at": [3, 4.5]},
]


def arrow():
    return pytest.importorskip("pyarrow").Table.from_pylist(ROWS)


def saved(name, text):
    Path(name).write_text(text)
    return name


def parquet():
    pytest.importorskip("pyarrow.parquet").write_table(arrow(), "rows", row_group_size=1)
    return "rows"


class Stream:
    """A table of some other library, known only by Arrow's interface."""

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)

    def __init__(self):
        self.table = arrow()


FORMS = {
    "dicts": lambda: ROWS,
    "a generator of dicts": lambda: (row for row in ROWS),
    "dicts that lack keys": lambda: [{k: v for k, v in r.items() if v is not None} for r in ROWS],
    "JSON": lambda: saved("rows.json", json.dumps(ROWS, indent=1)),
    "JSON in an object": lambda: saved("rows.json", json.dumps({"version": 1, "data": ROWS})),
    "JSON Lines": lambda: saved("rows.txt", "\n\n".join(map(json.dumps, ROWS))),
    "Parquet": parquet,
    "Arrow": arrow,
    "an Arrow reader": lambda: arrow().to_reader(),
    "an Arrow stream": Stream,
    "pandas": lambda: pytest.importorskip("pandas").DataFrame(ROWS, index=[9, 4]),
    "nullable pandas": lambda: pytest.importorskip("pandas").DataFrame(ROWS).convert_dtypes(),
    "Polars": lambda: pytest.importorskip("polars").DataFrame(ROWS, strict=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_videos(folder, form):
    assert named(dl.VideoSet(FORMS[form]())) == [("a.mp4", "run"), ("b.mp4", None)]
    types = {"text": str, "n": int, "x": float, "ok": bool, "at": list}
    videos = dl.VideoSet(FORMS[form](), columns={"path": "file", **{key: key for key in types}})
    assert (videos.column_types, videos.classes) == (types, [])
    assert repr([video.columns for video in videos]) == repr(
        [
            {"text": "12", "n": 1, "x": 0.5, "ok": True, "at": [1.0, 2.0]},
            {"text": "", "n": 2, "x": math.nan, "ok": False, "at": [3.0, 4.5]},
        ]
    )


def test_frames_and_series_without_headings(folder):
    pandas = pytest.importorskip("pandas")
    assert named(dl.VideoSet(pandas.DataFrame([("a.mp4", "run")]))) == [("a.mp4", "run")]
    assert named(dl.VideoSet(pandas.Series(["a.mp4"]))) == [("a.mp4", None)]


def test_tuples_by_position(folder):
    rows = [(7, np.float32(0.5), ["A dog.", "A pup."]), (8, np.int64(2), ["A cat."])]
    videos = dl.VideoSet(rows, columns={"path": "{0}.mp4", "score": 1, "captions": 2})
    assert videos.column_types == {"score": float, "captions": object}
    assert column(videos, "captions") == [["A dog.", "A pup."], ["A cat."]]


@pytest.mark.parametrize(
    ("last", "kind"), [([[5], [6]], list), ([[5], [6, 7]], object), ([5, 6], object), ([], object)]
)
def test_only_lists_of_one_shape_can_be_tensors(folder, last, kind):
    videos = dl.VideoSet([("a.mp4", [[1], [2]]), ("b.mp4", last)], columns={"path": 0, "x": 1})
    assert (videos.column_types, column(videos, "x")) == ({"x": kind}, [[[1], [2]], last])


def test_one_line_of_json_lines_is_one_row(read):
    text = '{"file": "a.mp4", "objects": [{"name": "dog"}]}'
    assert named(read(text, "one.jsonl", columns={"path": "file"})) == [("a.mp4", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"file": "a.mp4"},\n]', r"line \d, column \d+, is not valid JSON"),
        ('{"file": "a.mp4"}\n{"file": "b.mp4"\n', "line 3.*not valid JSON"),
        ('{"file": "a.mp4"}\n\n{"label": 1}\n', "line 3: the path is empty"),
        ('[{"file": "a.mp4"}, 7]', r"\[1\] is .*one kind"),
        ('{"file": {"0": "a.mp4"}}', 'orient="records"'),
        ('[{"id": 7}]', "none of the columns.*columns="),
        ("[{}]", "no columns"),
        pytest.param("[" * 200_000, "JSON", id="deep"),
    ],
)
def test_faulty_json_is_refused_with_its_place(read, text, message):
    with pytest.raises(dl.ListError, match=rf"rows\.json.*{message}"):
        read(text, "rows.json")


def test_a_parquet_file_that_is_cut_off(read):
    with pytest.raises(dl.ListError, match="cannot be read as Parquet"):
        read(Path(parquet()).read_bytes()[:-20], "rows.parquet")


def test_parquet_without_pyarrow_says_what_to_install(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(dl.ConfigurationError, match="pip install pyarrow"):
        read(b"PAR1\x15", "rows.parquet")


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_a_folders_metadata_is_read_with_columns_and_pointed_out_without(folder, caplog, name):
    if name.endswith("parquet"):
        Path(parquet()).rename(name)
    elif name.endswith("csv"):
        saved(name, "file,label\na.mp4,run\nb.mp4,\n")
    else:
        saved(name, "\n".join(map(json.dumps, ROWS)))
    videos = dl.VideoSet(folder, columns={"path": "file", "label": "label"})
    assert named(videos) == [("a.mp4", "run"), ("b.mp4", None)] and not caplog.text
    assert len(dl.VideoSet(folder)) == 8
    assert f'{name}" was not read' in caplog.text and "columns=" in caplog.text


def test_two_metadata_files_are_not_chosen_between(folder):
    saved("metadata.csv", "file\na.mp4\n"), saved("metadata.jsonl", '{"file": "b.mp4"}')
    with pytest.raises(dl.ConfigurationError, match=r"both metadata\.csv and metadata\.jsonl"):
        dl.VideoSet(folder, columns={"path": "file"})


def test_json_lines_past_the_limit_are_refused_before_any_is_parsed(read):
    with pytest.raises(dl.ListError, match="limit of 20,000,000 rows"):
        read(b"{\n" * (MAX_ROWS + 1), "rows.jsonl")


def test_the_lines_of_an_indented_array_do_not_count_as_rows(read, monkeypatch):
    monkeypatch.setattr("dali_lifecycle.video.manifest.text.MAX_ROWS", 2)
    assert len(read(json.dumps(ROWS, indent=1), "rows.json")) == 2


@pytest.mark.parametrize("wrap", ["{}", '{{"version": 1, "data": {}}}'])
def test_an_array_past_the_limit_is_refused_before_it_is_parsed(read, monkeypatch, wrap):
    monkeypatch.setattr("dali_lifecycle.video.manifest.tables.MAX_ROWS", 2)
    row = json.dumps({"file": "a.mp4", "text": '"], {,\\', "caption": [",", "}"]})
    assert len(read(wrap.format(f"[{row}, {row}]"), "rows.json")) == 2
    assert len(read(f"{row}\n{row}\n", "rows.jsonl")) == 2
    with pytest.raises(dl.ListError, match="limit"):
        read(wrap.format(f"[{row}, {row}, not JSON]"), "rows.json")


def test_a_value_of_many_lines_is_shortened_too():
    assert len(str(dl.ConfigurationError("x\n" * 9999 + "Do this."))) < 200


@pytest.mark.parametrize("wrap", [bytes, lambda data: {"bytes": data}, bytes.hex])
def test_a_videos_content_in_place_of_its_path_gets_a_short_error(folder, wrap):
    with pytest.raises(dl.LifecycleError, match=r"videos\[0\]") as caught:
        dl.VideoSet([{"video": wrap(Path("a.mp4").read_bytes())}], columns={"path": "video"})
    assert len(str(caught.value)) < 600
