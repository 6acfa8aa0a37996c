"""Class files, the spelling of labels, and several labels for one video."""

from pathlib import Path

import pytest

import dali_lifecycle as dl

from .conftest import named

RUN_AND_WALK = {
    "names": "run\nwalk\n",
    "a heading": "class_name\nrun\nwalk\n",
    "id,key": "id,key\n0,run\n1,walk\n",
    "any header": "Nr;Bewegung\n1;walk\n0;run\n",
    "spaces": "id verb\n0 run\n1 walk\n",
    "a title": "My classes\n0,run\n1,walk\n",
    "name first": "run,0\nwalk,1\n",
    "name first, headed": "name\tid\nwalk\t1\nrun\t0\n",
    "more columns": "id,key,instances,category\n0,run,\"['jog', 'dash']\",move\n1,walk,[],move\n",
    "name first, spaced": "walk 1\nrun 0\n",
    "name first, colons": "walk: 1\nrun: 0\n",
    "name first, equals": "walk=1\nrun=0\n",
    "bars": "1|walk\n0|run\n",
    "equals": "1 = walk\n0 = run\n",
    "dashes": "0 - run\n1 - walk\n",
    "empty columns": "run,,\nwalk,,\n",
    "numbered, with empty columns": '0 run,\n"1 walk",\n',
    "counts": "label,videos\nrun,70\nwalk,12\n",
    "a separator's line": "sep=;\nid;name\n0;run\n1;walk\n",
    "a spreadsheet": "My classes;;\n;;\n;ID;NAME\n; 0 ;run\n;;\n;1; walk\n",
    "JSON array": '["run", "walk"]',
    "JSON by name": '{"walk": "1", "run": "0"}',
    "JSON by number": '{"1": "walk", "0": "run"}',
}


@pytest.mark.parametrize("form", RUN_AND_WALK)
@pytest.mark.parametrize("text", ["a.mp4,walk\nb.mp4,run\n", "a.mp4,1\nb.mp4,0\n"])
def test_each_form_of_class_file(read, form, text):
    Path("classes").write_text(RUN_AND_WALK[form])
    videos = read(text, classes="classes")
    assert (videos.classes, [video.label for video in videos]) == (["run", "walk"], [1, 0])


@pytest.mark.parametrize(
    "names",
    [
        ["no hand", "1 finger", "2 fingers"],
        ["level 1", "level 2"],
        ["run", "action, cut", "walk"],
        ["run", "playing tag", "1 finger"],
        ["1. Warm-up", "2. Sprint"],
        ["hit, then run", "sit, then stand"],
    ],
)
def test_names_that_look_like_something_else(read, names):
    Path("classes").write_text("\n".join(names))
    assert read(f"a.mp4\t{names[0]}\n", classes="classes").classes == names


def test_a_class_that_starts_with_a_hash_needs_json_or_a_number(read):
    Path("classes").write_text("sit\n#dance\n")
    with pytest.raises(dl.ListError, match=r'line 1: the label "#dance".*# starts a comment'):
        read("a.mp4,#dance\n", classes="classes")
    for text in ('["sit", "#dance"]', "0 sit\n1 #dance\n"):
        Path("classes").write_text(text)
        assert read("a.mp4,#dance\n", classes="classes")[0].label == 1


@pytest.mark.parametrize(
    ("heading", "labels"),
    [("action", "run walk"), ("Bewegung", "run run"), ("action", "0 1"), ("verbs", "1 2")],
)
def test_an_unused_first_line_may_be_a_heading(read, heading, labels):
    Path("classes").write_text(f"{heading}\nrun\nwalk\n")
    with pytest.warns(dl.LifecycleWarning, match=f'classes line 1: "{heading}"') as caught:
        read("a.mp4,{}\nb.mp4,{}\n".format(*labels.split()), classes="classes")
    assert Path(caught[0].filename).name == "conftest.py"


@pytest.mark.parametrize("other", ["Run On", "run_on", "run on.", "\uff52un on", "RunOn"])
def test_labels_that_differ_only_in_spelling(read, other):
    text = f"a.mp4,run on\nb.mp4,{other}\n"
    with pytest.warns(dl.LifecycleWarning, match="line 2") as caught:
        assert len(read(text).classes) == 2
    assert f'"{other}"' in str(caught[0].message) and '"run on"' in str(caught[0].message)
    assert [video.label for video in read(text, classes=["sit", "run on"])] == [1, 1]
    assert [video.label for video in read(text, classes=[other, "run on"])] == [1, 0]


def test_names_that_only_seem_alike_stay_apart(read):
    assert len(read("a.mp4,A\nb.mp4,A-\nc.mp4,v1.1\na.mp4,v11\n").classes) == 4


def test_a_class_named_twice_is_named(read):
    with pytest.raises(dl.ListError, match=r'classes\[2\]: the class "run" .*classes\[0\]'):
        read("a.mp4,run\n", classes=["run", "walk", "run"])
    Path("classes").write_text("1 run\n2 walk\n3 walk\n")
    with pytest.raises(dl.ListError, match=r'line 3: the class "walk" .*line 2'):
        read("a.mp4,run\n", classes="classes")


def test_a_stray_line_does_not_turn_numbered_classes_into_names(read):
    Path("classes").write_text("1,run\n2,walk\n3,sit\nTotal\n")
    with pytest.raises(dl.ListError, match='line 4: "Total" has no number'):
        read("a.mp4,1\n", classes="classes")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,name\n1,run\n2,walk\nTotal,\n", "line 4: .* does not fit the header"),
        ("id,name\n1,run\n2,walk\n,sit\n", "line 4: .* does not fit the header"),
        ("id,name\n1,run\n2,walk, slowly\n", "line 3: .* does not fit the header"),
        ('[{"id": 1, "name": "walk"}, {"id": 0, "name": "run"}]', "Give an array of names"),
        ("id,name\n0,\n1,\n", "line 1: it is not clear"),
        ("UCF\n1 run\n2 walk\n3 sit\n", 'line 1: "UCF" has no number'),
        ("1,run,70\n2,walk,12\n", "line 1: it is not clear.*header"),
    ],
)
def test_a_class_file_that_could_shift_the_labels_is_refused(read, text, cause):
    Path("classes").write_text(text)
    with pytest.raises(dl.ListError, match=cause):
        read("a.mp4,1\n", classes="classes")


def test_with_columns_the_folder_is_no_label_unless_asked_for(read, folder):
    settings = {"columns": {"path": 0}, "classes": [folder.name]}
    assert named(read("a.mp4\n", **settings)) == [("a.mp4", None)]
    assert named(read("a.mp4\n", labels="folder", **settings)) == [("a.mp4", folder.name)]


@pytest.mark.parametrize(
    ("text", "multi_label"),
    [
        ("path,labels\na.mp4,2; 0;2\nb.mp4,\nc.mp4,1;\n", ";"),
        ("a.mp4 2,0\nb.mp4\nc.mp4 1\n", ","),
        ('a.mp4,"2,0"\nb.mp4\nc.mp4,1\n', ","),
        ("a.mp4,2 0 2\nb.mp4\nc.mp4,1\n", " "),
        ("a.mp4\tz|x\nb.mp4\t\nc.mp4\ty\n", "|"),
        ("path,labels\na.mp4,\"['z', 'x']\"\nb.mp4,[]\nc.mp4,['y']\n", True),
        ("path,labels\na.mp4,['z' 'x']\nb.mp4,[]\nc.mp4,['y']\n", True),
        ('[["a.mp4", [2, 0]], ["b.mp4", []], ["c.mp4", 1]]', True),
    ],
)
def test_several_labels(read, text, multi_label):
    videos = read(text, multi_label=multi_label)
    assert [video.label for video in videos] == [(0, 2), (), (1,)]
    assert videos.multi_label and len(videos.classes) == 3


@pytest.mark.parametrize(
    ("text", "multi_label", "message"),
    [
        ("a.mp4,[1 2]\n", True, "line 1: .* is not one label"),
        ("a.mp4,'10'\n", None, "line 1: .* is not one label"),
        ("a.mp4,1;2\n", None, "multi_label="),
        ("a.mp4,2,0\nb.mp4\nc.mp4,1\n", ",", "line 1: .*in one cell"),
        ("a.mp4 2 0 2\nb.mp4\nc.mp4 1\n", " ", "line 1: .*in one cell"),
        ('[["a.mp4", [1, 2]]]', None, "multi_label=True"),
        ("a.mp4,run;sit\n", True, 'multi_label=";"'),
        ('[["a.mp4", [0, 1, 0]]]', True, "a mark for each class"),
    ],
)
def test_several_labels_are_not_misread(read, text, multi_label, message):
    with pytest.raises(dl.ListError, match=message):
        read(text, multi_label=multi_label)


def test_labels_with_their_times_draw_a_warning(read):
    with pytest.warns(dl.LifecycleWarning, match="a start and an end"):
        read("path,actions\na.mp4,c092 11.90 21.20;c147 0.00 12.60\n", multi_label=";")


@pytest.mark.parametrize("heading", ["Activities", "verb", "List of class names", "0"])
def test_a_heading_that_takes_the_number_0(read, heading):
    Path("classes").write_text(f"{heading}\nrun\nwalk\nsit\n")
    with pytest.warns(dl.LifecycleWarning, match=f'line 1: "{heading}" is class 0'):
        read("a.mp4,0\nb.mp4,1\nc.mp4,2\n", classes="classes")


def test_a_key_twice_in_a_json_object(read):
    Path("classes").write_text('{"run": 0, "walk": 1, "run": 2}')
    with pytest.raises(dl.ListError, match='"run" is named twice'):
        read("a.mp4,run\n", classes="classes")


@pytest.mark.parametrize(
    ("labels", "fix"),
    [
        (["A dog runs.", "A cat is asleep."], '"caption"'),
        (["run", "NA"], "empty those cells"),
        (["run", "run;walk"], 'multi_label=";"'),
        (["don't", "don\u2019t"], "spell them alike"),
    ],
)
def test_labels_that_were_probably_not_meant_as_classes(read, labels, fix):
    text = "a.mp4,{}\nb.mp4,{}\n".format(*labels)
    with pytest.warns(dl.LifecycleWarning, match=fix):
        assert read(text).classes == sorted(labels)
    assert read(text, classes=labels).classes == labels
