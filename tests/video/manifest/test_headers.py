"""Which column is taken for what, and which lines are rows, without `columns=`."""

import logging
import shutil
from collections import namedtuple

import pytest

import dali_lifecycle as dl

from .conftest import named


@pytest.mark.parametrize(
    "text",
    [
        "video_id,duration,label\na.mp4,10,run\n",
        "video_id duration label\na.mp4 10 run\n",
        "Datei;Dauer;Label\na.mp4;10;run\n",
        "Export\n\nmovie,n,Action\na.mp4,10,run\n",
        "name,source_file,class\nfirst,a.mp4,run\n",
        "#,file,frames,label\n1,a.mp4,10,run\n",
        "# path,duration,label\na.mp4,10,run\n",
        "#path,duration,label\n# made by hand\na.mp4,10,run\n",
        "# video id\na.mp4 run\n",
        "# id,path,label\na.mp4,run\n",
        "sep=;\nfile;label\na.mp4;run\n",
        "Video and label list\na.mp4 run\n",
        ",,\nExport,,\n,,\n,FILE,LABEL\n,a.mp4,run\n",
        "path,x,y,gt\na.mp4,1,2,run\n",
        "video,id,\npath,duration,label\na.mp4,10,run\n",
    ],
)
def test_the_column_named_like_a_label_is_the_label(read, text):
    assert named(read(text)) == [("a.mp4", "run")]


@pytest.mark.parametrize(
    "text",
    [
        "file_name,text\na.mp4,A dog runs.\n",
        "video,prompt\na.mp4,dog\n",
        "video_id,duration_ms\na.mp4,10\n",
        ",file\n0,a.mp4\n",
        "Unnamed: 0,movie\n0,a.mp4\n",
        "Unnamed: 0.1,Unnamed: 0,file\n0,0,a.mp4\n",
        "level_0,index,file\n0,4,a.mp4\n",
        "# file_name,text\na.mp4,A dog runs.\n",
        "# path frames\na.mp4 12\n",
    ],
)
def test_other_columns_are_no_labels(read, text):
    videos = read(text)
    assert (named(videos), videos.classes) == ([("a.mp4", None)], [])


@pytest.mark.parametrize(
    "header",
    [
        "path,x,y",
        "path,X (px),Y (px)",
        "path,cx,y",
        "path,y,z",
        "path,duration,y",
        "path,verb,noun",
        "path,num_labels,verb_class",
        "path,text_label,duration",
        "path,aesthetics,llava",
        "datei,dauer,art",
        "datei,dauer,art,",
        "path,verb_class,noun_class",
    ],
)
def test_columns_that_might_be_labels_are_not_guessed_at(read, header):
    with pytest.raises(dl.ListError, match=r"line 1: it is not clear.*columns="):
        read(f"{header}\na.mp4,1,2\n")


@pytest.mark.parametrize(
    "text",
    [
        "a.mp4,10,run\nb.mp4,12,walk\n",
        "a.mp4,10,run\nb.mp4,1,run\n",
        "a.mp4,10,run\nb.mp4,10,walk\nc.mp4,10,run\n",
        "run;a.mp4;10\nwalk;b.mp4;12\n",
        "a.mp4,3,run\nb.mp4,0,walk\n",
        "a.mp4,3,run\nb.mp4,3,run\n",
        "a.mp4,3,train\nb.mp4,5,train\n",
        "a.mp4,3,A dog runs.\nb.mp4,5,A cat sits.\n",
        "0,a.mp4,3\n1,b.mp4,5\n",
        ",0\n0,a.mp4\n",
        "x,y\na.mp4,run\n",
    ],
)
def test_the_label_is_not_guessed_among_cells_without_a_known_heading(read, text):
    with pytest.raises(dl.ListError, match=r"line \d: it is not clear.*columns="):
        read(text)


@pytest.mark.parametrize("columns", [None, {"path": "file", "label": "label"}])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("| file | label |\n|:---|---:|\n| a.mp4 | run |\n", "line 2 .* a rule.* Remove it"),
        ("file   label\n-----  -----\na.mp4  run\n============\n", "line 2 .* a rule.* Remove it"),
        ("```csv\nfile,label\na.mp4,run\n```\n", 'line 4: .*```" does not exist'),
        ("file Label ID\na.mp4 run on\nb.mp4 sit\n", "line 3: the row has 2 cells.*quotes"),
        ("file n label\na.mp4 1 run on\n", "line 2: the row has . cells.*quotes"),
    ],
)
def test_pasted_text_is_refused_with_its_line(read, text, cause, columns):
    with pytest.raises(dl.LifecycleError, match=cause):
        read(text, columns=columns)


@pytest.mark.parametrize("columns", [None, {"path": 0, "label": 1}])
@pytest.mark.parametrize("first", ["a.mp5,run", "clips/a,run", "a.mp5,1"])
def test_a_broken_first_row_is_no_title_and_no_header(read, first, columns):
    with pytest.raises(dl.ListError, match=r"line 1: .* is not a video"):
        read(f"{first}\nb.mp4,walk\n", columns=columns)


@pytest.mark.parametrize(
    "text",
    [
        "#1.mp4,walk\n#a.mp4,sit\n",
        "# made by hand\n#1.mp4 walk\n#gone.mp4 sit\n",
        'path,label\n"#1.mp4",walk\n# a "comment\n',
        'path,notes,label\n#1.mp4,"x\n\n# y",walk\n',
    ],
)
def test_a_line_that_starts_with_a_hash_is_a_row_if_its_file_exists(read, text):
    assert named(read(text)) == [("#1.mp4", "walk")]


@pytest.mark.parametrize(
    "text",
    [
        "Our clips, second try\na.mp4,run on\nb.mp4,sit\n",
        "path label\na.mp4 run on\nb.mp4 sit\n",
        '"a.mp4" "run on" "1" "5"\n"b.mp4" "sit" "1" "5"\n',
    ],
)
def test_spaces_in_titles_headings_and_labels(read, text):
    assert named(read(text, segments="frames")) == [("a.mp4", "run on"), ("b.mp4", "sit")]


def test_a_hash_before_the_path_is_never_passed_over_in_silence(read, caplog):
    text = 'label,path\nrun,a.mp4\n#dance,b.mp4\n"#sing",c.mp4\n'
    with pytest.raises(dl.ListError, match=r"line 3 starts with #.*columns="):
        read(text)
    assert named(read(text, columns={"path": "path", "label": "label"}))[1] == ("b.mp4", "#dance")
    assert "line 3 starts with #" in caplog.text


def test_unusual_files_in_a_folder_are_counted(folder, caplog):
    for name in ("x.gif", "y.GIF", "z.webp", "notes.txt"):
        shutil.copy("a.mp4", name)
    with caplog.at_level(logging.WARNING):
        assert len(dl.VideoSet(folder)) == 8
    assert len(caplog.records) == 1
    assert "2 .gif, 1 .webp. " in caplog.text and "list them" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", ["ç", "✓", "É", "走る", "“x” €5"])
def test_a_very_short_list_in_any_form_of_unicode(read, name, encoding):
    assert read(f"a.mp4,{name}\n".encode(encoding)).classes == [name]


@pytest.mark.parametrize("name", ["é", "Müller", "“x” €5", "ÀÉÎ", "½ °"])
@pytest.mark.parametrize("end", ["", "\n"])
def test_a_very_short_list_in_windows_1252(read, name, end):
    assert read(f"{name},a.mp4{end}".encode("cp1252")).classes == [name]


@pytest.mark.parametrize("name", ["★☆→©®±", "Ã©", "🙂🙂", "÷§¶"])
def test_valid_utf_8_is_never_taken_for_another_encoding(read, name):
    assert read(f"{name},a.mp4\n" * 99).classes == [name]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["run", "é"])
def test_utf_16_without_a_byte_order_mark_needs_its_name(read, name, encoding):
    data = f"a.mp4,{name}\n".encode(encoding)
    with pytest.raises(dl.ListError, match=r"encoding=.*utf-16-le"):
        read(data)
    assert read(data, encoding=encoding).classes == [name]


@pytest.mark.parametrize("comment", ['# a,"b', '#a,"b" c'])
@pytest.mark.parametrize("end", ["", '# c"\n'])
def test_a_quote_in_a_comment_opens_no_cell(read, comment, end):
    text = f"{comment}\npath,label\na.mp4,run\n{comment}\nb.mp4,sit\n{end}"
    assert named(read(text)) == [("a.mp4", "run"), ("b.mp4", "sit")]


JAPANESE = "a.mp4,走る\nb.mp4,歩く\nc.mp4,あ\n"


def test_another_encoding_is_read_when_it_is_named(read, folder):
    (folder / "classes.txt").write_bytes("歩く\n走る\nあ\n".encode("shift_jis"))
    videos = read(JAPANESE.encode("shift_jis"), encoding="shift_jis", classes="classes.txt")
    assert [(video.label, videos.classes[video.label]) for video in videos[:2]] == [
        (1, "走る"), (0, "歩く"),
    ]  # fmt: skip
    with pytest.raises(dl.ListError, match=r"not valid utf-8.*encoding="):
        read(JAPANESE.encode("shift_jis"), encoding="utf-8")
    with pytest.raises(dl.ConfigurationError, match="encoding='base64'"):
        read(JAPANESE, encoding="base64")


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("shift_jis", "走行 歩行"),
        ("shift_jis", "、 。"),
        ("gbk", "跑步 走路"),
        ("cp1251", "жди пляж"),
    ],
)
@pytest.mark.parametrize(
    "padding", ["", "# A long comment in plain English, as some lists have.\n"]
)
def test_without_its_encoding_a_list_names_the_argument(read, caplog, encoding, names, padding):
    text = padding * 9 + "a.mp4,{}\nb.mp4,{}\n".format(*names.split())
    try:
        assert len(read(text.encode(encoding)).classes) == 2
    except dl.ListError as error:
        assert "encoding=" in str(error) + caplog.text
    else:
        assert "encoding=" in caplog.text


@pytest.mark.parametrize(
    "text", ["a.mp4,1\n\x1b[2J.mp4,1\n", "a.mp4,1\nb.mp4,\x1b[2J\n", "path,\x1b[2J\na.mp4,1\n"]
)
def test_control_characters_are_escaped_in_messages(read, text):
    with pytest.raises(dl.LifecycleError, match=r"\\x1b\[2J") as caught:
        read(text)
    assert "\x1b" not in str(caught.value)


def test_the_fields_of_named_tuples_can_show_that_a_number_is_no_label(folder):
    def rows(fields, *cells):
        return dl.VideoSet([namedtuple("Row", fields)("a.mp4", *cells)])

    assert named(rows("path duration", 10)) == [("a.mp4", None)]
    assert named(rows("path frames label", 10, "run")) == [("a.mp4", "run")]
    with pytest.raises(dl.ListError, match=r"not clear.*columns="):
        rows("clip verb", "run")


@pytest.mark.parametrize("settings", [{}, {"columns": {"path": "path", "label": "label"}}])
@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (",,s\na.mp4,run,1\n", "line 2 looks like a row of units"),
        (",-,-\na.mp4,run,1\n", "line 2 looks like a row of units"),
        ("(file),(name),[s]\na.mp4,run,1\n", "line 2 looks like a row of units"),
        ("a.mp4,run,1\nTotal,,1\n", "line 3: .*Total. does not exist"),
        ("", "no rows"),
    ],
)
def test_a_row_that_is_no_data_is_named_as_the_cause(read, rows, cause, settings):
    with pytest.raises(dl.LifecycleError, match=cause):
        read("path,label,duration\n" + rows, **settings)


def test_totals_beside_an_empty_path_are_refused(read):
    with pytest.raises(dl.ListError, match=r"line 3: the path is empty.*remove the row"):
        read("label,path,duration\nrun,a.mp4,1\nTotal,,1\n")


def test_videos_and_labels_may_be_named_like_units_and_totals(read, folder):
    shutil.copy("a.mp4", "[1]")
    assert named(read("label,path\ns,[1]\nsum,b.mp4\n")) == [("[1]", "s"), ("b.mp4", "sum")]
    videos = read("path,label\na.mp4,run\nTotal,\n", skip_bad=True)
    assert named(videos) == [("a.mp4", "run")] and len(videos.skipped) == 1
