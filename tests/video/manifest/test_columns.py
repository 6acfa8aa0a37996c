"""`columns=`: roles, templates, and the columns that are carried."""

import csv
import io
import math
import zipfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dali_lifecycle as dl

from .conftest import column, named

BOTH = [("7.mp4", "run on"), ("8.mp4", "sit")]


@pytest.mark.parametrize(
    ("text", "path", "label"),
    [
        ("7;run on\n8;sit\n", "{0}.mp4", 1),
        ("id;label\n7;run on\n8;sit\n", "{0}.mp4", 1),
        ("id;label\n7;run on\n8;sit\n", "{id}.mp4", "label"),
        ("Title\n\nID ,The Verb\n7,run on\n8,sit\n", "{id}.mp4", "the_verb"),
        ("# id,verb\n7,run on\n8,sit\n", "{id}.mp4", "verb"),
        ("# id,verb\nid,verb\n7,run on\n8,sit\n", "{id}.mp4", "verb"),
        ("verb\tx\nrun on\t7.mp4\nverb\tx\nsit\t8.mp4\n", "x", 0),
        ("verb|x\nrun on|7.mp4\nsit|8.mp4\n", 1, 0),
        ("My clips\n7.mp4 run on\n8.mp4 sit\n", 0, 1),
        ('file split verb\n7.mp4 train "run on"\n8.mp4 val sit\n', "file", "verb"),
        ('7.mp4 train "run on"\n8.mp4 val sit\n', 0, 2),
    ],
)
def test_columns_by_name_or_position(read, text, path, label):
    assert named(read(text, columns={"path": path, "label": label})) == BOTH


def test_nothing_is_guessed(read):
    (video,) = read("path,label,start,end\na.mp4,run,2,5\n", columns={"path": "path"})
    assert (video.label, video.segment, video.columns) == (-1, range(12), {})


@pytest.mark.parametrize("row", ["x,4,14", "x,4.0,14.0", "x,04,014"])
def test_a_template_formats_numbers_as_numbers(read, row):
    videos = read(f"id,from,to\n{row}\n", columns={"path": "{id}_{from:06}_{to:06d}.mp4"})
    assert named(videos) == [("x_000004_000014.mp4", None)]


def test_a_missing_first_video_is_no_header_under_a_template(read):
    with pytest.raises(dl.VideoError, match=r"line 1: .*clip\.mp4.* does not exist"):
        read("clip,1\n7,0\n", columns={"path": "{0}.mp4", "label": 1})


def test_a_cell_is_never_a_template(read):
    assert named(read("id\n{0}\n", columns={"path": "{id}.mp4"})) == [("{0}.mp4", None)]


@pytest.mark.parametrize(
    ("row", "unit", "roles", "segment"),
    [
        ("2,5", "frames", {"start": "s", "end": "e"}, range(2, 5)),
        ("00:00:00.10,0:00.2", "seconds", {"start": "s", "end": "e"}, range(3, 6)),
        ("2,5", "frames", {"start": "s"}, range(2, 12)),
        ("2,5", "frames", {"end": "e"}, range(5)),
    ],
)
def test_segments(read, row, unit, roles, segment):
    (video,) = read(f"f,s,e\na.mp4,{row}\n", columns={"path": "f", **roles}, segments=unit)
    assert (video.segment, video.frames) == (segment, 12)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1;-20;0", [1, -20, 0]),
        ("1;2.5;1e3", [1.0, 2.5, 1000.0]),
        ("1,5;2;3", [1.5, 2.0, 3.0]),
        ("1;;NA", [1.0, math.nan, math.nan]),
        ("True;FALSE;true", [True, False, True]),
        ("007;8;9", ["007", "8", "9"]),
        ("1984;A dog;", ["1984", "A dog", ""]),
        ("99999999999999999999;1;2", ["99999999999999999999", "1", "2"]),
        ("9007199254740993;;1", ["9007199254740993", "", "1"]),
        (";None;", ["", "None", ""]),
    ],
)
def test_a_carried_column_has_one_type(read, cells, expected):
    text = "".join(f"a.mp4;{cell}\n" for cell in cells.split(";"))
    videos = read(text, columns={"path": 0, "x": 1})
    assert repr(column(videos, "x")) == repr(expected)
    assert videos.column_types == {"x": type(expected[0])}


def test_captions_stay_text_even_if_all_are_digits(read):
    assert column(read("a.mp4,1984\n", columns={"path": 0, "caption": 1}), "caption") == ["1984"]


def test_one_word_among_numbers_is_pointed_out(read, caplog):
    videos = read("a.mp4,1.5\nb.mp4,#DIV/0!\nc.mp4,2\n", columns={"path": 0, "score": 1})
    assert column(videos, "score") == ["1.5", "#DIV/0!", "2"]
    assert 'line 2: "#DIV/0!" is not a plain number' in caplog.text


def test_a_doubtful_thousands_mark_is_pointed_out(read, caplog):
    assert column(read("a.mp4;7\nb.mp4;1.200\n", columns={"path": 0, "x": 1}), "x") == [7.0, 1.2]
    assert 'line 2: "1.200" was read as 1.2' in caplog.text


def test_text_in_a_typed_table_stays_text(read):
    videos = read('[["a.mp4", "0.5"], ["b.mp4", 2]]', columns={"path": 0, "x": 1})
    assert column(videos, "x") == ["0.5", "2"]


def test_quotes_in_a_caption_that_nobody_escaped(read):
    captions, columns = ['She said "Stop"', "'Tis the dogs'", '5" tall'], {"path": 0, "caption": 1}
    text = "".join(f"a.mp4\t{caption}\n" for caption in captions)
    assert column(read(text, columns=columns), "caption") == captions
    with pytest.raises(dl.ListError, match=r"line 4 is not valid CSV.*double those inside"):
        read(text + 'a.mp4\t"Stop" she said\n', columns=columns)


PIECES = [*"a \"',;|\t\r\n#{}[]\\é-", "\r\n", "---", "b.mp4", "b.mp4,3", "\nb.mp4"]
CAPTIONS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@settings(max_examples=300)
@given(
    captions=st.lists(CAPTIONS, min_size=1, max_size=4),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    order=st.sampled_from([1, -1]),
    header=st.sampled_from([None, "by name", "by position"]),
)
@example(captions=[" b.mp4\r"], separator="\t", quoting=0, order=-1, header=None)
@example(captions=["first\nb.mp4,3"], separator=",", quoting=0, order=1, header="by name")
@example(captions=["[{"], separator=",", quoting=0, order=-1, header=None)
def test_whatever_csv_writes_comes_back(read, captions, separator, quoting, order, header):
    text = io.StringIO()
    rows = [("file", "text")] * bool(header) + [("a.mp4", caption) for caption in captions]
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(row[::order] for row in rows)
    path, caption = ("file", "text") if header == "by name" else (0, 1)[::order]
    videos = read(text.getvalue(), columns={"path": path, "caption": caption})
    assert column(videos, "caption") == captions


@pytest.mark.parametrize("header", ["file,label,text\n", "movie,label,llava\n"])
def test_a_caption_that_looks_like_a_row_needs_no_columns(read, header):
    videos = read(header + 'a.mp4,1,"first\nb.mp4,3"\nc.mp4,0,x\n')
    assert named(videos) == [("a.mp4", "1"), ("c.mp4", "0")]


@pytest.mark.parametrize("header", ["", "text,file\n"])
@pytest.mark.parametrize("root", ["videos.zip", "file://{}"])
def test_captions_come_back_where_files_cannot_be_looked_up(read, folder, header, root):
    with zipfile.ZipFile("videos.zip", "w") as archive:
        archive.write("a.mp4")
    text = header + '"first\nx,b.mp4\n",a.mp4\n#fun times,a.mp4\n# Only a comment,\n'
    videos = read(text, root=root.format(folder), columns={"path": 1, "caption": 0})
    assert column(videos, "caption") == ["first\nx,b.mp4\n", "#fun times"]


def test_a_caption_beside_a_label_needs_a_header_or_columns(read):
    text = 'a.mp4,1,"first\nb.mp4,3"\nc.mp4,0,x\n'
    with pytest.raises(dl.ListError, match=r"line 1: it is not clear.*columns="):
        read(text)
    assert named(read(text, columns={"path": 0, "label": 1})) == [("a.mp4", "1"), ("c.mp4", "0")]


def test_a_missing_first_video_does_not_make_a_file_untidy(read):
    text = 'gone.mp4,x\na.mp4,"first\nb.mp4,3"\n'
    videos = read(text, columns={"path": 0, "caption": 1}, skip_bad=True)
    assert column(videos, "caption") == ["first\nb.mp4,3"]


def test_a_hash_in_a_caption_or_after_an_empty_cell_starts_no_comment(read):
    assert named(read("text\tfile\n\t#1.mp4\n")) == [("#1.mp4", None)]
    text = 'text,file\n"#a, b",#1.mp4\n'
    assert named(read(text, columns={"path": "file"})) == [("#1.mp4", None)]
    with pytest.raises(dl.ListError, match=r"line 2 starts with #.*columns="):
        read(text)


def test_spaces_stay_in_a_valid_file_but_not_under_a_padded_header(read):
    columns = {"path": "file", "caption": "text", "n": "n"}
    for header, caption in (("file,text,n", " A dog"), ("file, text, n", "A dog")):
        (video,) = read(f"{header}\na.mp4, A dog, 3\n", columns=columns)
        assert video.columns == {"caption": caption, "n": 3}


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("file,text\na.mp4,x\n", {"path": "file", "c": "txt"}, 'line 1.*"txt".*"file", "text"'),
        ("file;text\na.mp4;x\n", {"path": "path"}, 'line 1.*"path".*"file", "text"'),
        ("file,x,x\na.mp4,1,2\n", {"path": "file", "c": "x"}, "line 1: two columns"),
        ("a.mp4,x\n", {"path": 0, "c": 2}, "position 2.* only 2"),
        ("file,text\na.mp4,x, y\n", {"path": "file", "c": "text"}, "line 2.*quotes"),
        ('id,text\n7,"x\n8,y\n7,"z"\n', {"path": "{id}.mp4"}, "line 2.*not closed"),
        ("id,n\nx,four\n", {"path": "{id}_{n:06}.mp4"}, 'line 2: "four" is not a number'),
        ("id,n\n,4\n", {"path": "{id}.mp4"}, "line 2.*empty"),
        ("f,s,e\na.mp4,1,2\n", {"path": "f", "start": "s", "end": "e"}, "line 2.*segments="),
    ],
)
def test_a_list_that_does_not_fit_its_columns(read, text, columns, message):
    with pytest.raises(dl.ListError, match=message):
        read(text, columns=columns)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["path"], "must be a dict"),
        ({"file_name": "path"}, 'with a "path"'),
        ({"path": -1}, "position from 0"),
        ({"path": 0, "label": None}, "position from 0"),
        ({"path": 0, "frames": 1}, '"frames", which a batch has'),
        *(({"path": path}, "not a template") for path in ("{id", "{}", "{a!r}", "{a:99999}")),
    ],
)
def test_columns_that_cannot_work(read, columns, message):
    with pytest.raises(dl.ConfigurationError, match=message):
        read("a.mp4,1\n", columns=columns)


def test_a_folder_has_no_columns(folder):
    with pytest.raises(dl.ConfigurationError, match=r"metadata\.csv"):
        dl.VideoSet(folder, columns={"path": "file_name"})


def test_marks_for_two_classes_are_not_taken_for_class_numbers(read):
    with pytest.raises(dl.ListError, match="look like a mark for each class"):
        read("a.mp4,1;0\nb.mp4,0;1\n", multi_label=";")
    assert [v.label for v in read("a.mp4,1;0\nb.mp4,1\n", multi_label=";")] == [(0, 1), (1,)]
