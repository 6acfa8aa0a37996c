"""The sources of one manager give a class the same label."""

import ast
import io
import re
import shutil
import tarfile

import pytest
from torch.utils.data import Subset

import dali_lifecycle as dl

TRAIN, VAL = ["cat", "dog", "eel"], ["cat", "eel"]


def folder(place, video, names):
    for name in names:
        (place / name).mkdir(parents=True)
        shutil.copy(video, place / name / "a.mp4")
    return {"videos": place}


def table(place, video, names):
    place.write_text("path,label\n" + "".join(f"{video},{name}\n" for name in names))
    return {"videos": place.rename(place.with_suffix(".csv"))}


def shard(place, video, names):
    with tarfile.open(place.with_suffix(".tar"), "w") as tar:
        for number, name in enumerate(names):
            tar.add(video, f"{number}.mp4")
            member = tarfile.TarInfo(f"{number}.cls")
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    return {"videos": place.with_suffix(".tar")}


def regular(videos):
    return dl.VideoSource(videos, frames=1, batch_size=4)


def custom(videos):
    sample = lambda video, rng: {"video": dl.Clip(video, [0]), "label": video.label}  # noqa: E731
    return dl.ClipSource(videos, sample, batch_size=4)


def custom_of_a_subset(videos):
    return custom(Subset(videos, range(len(videos))))


def rows(video, names, **settings):
    return regular(dl.VideoSet([(video, name) for name in names], **settings))


@pytest.mark.parametrize("order", [("train", "val"), ("val", "train")])
@pytest.mark.parametrize(
    ("write", "source"),
    [(folder, regular), (table, custom), (shard, regular), (folder, custom_of_a_subset)],
)
def test_a_split_that_lacks_a_class_is_refused_with_the_fix(
    manager, videos, tmp_path, write, source, order
):
    lists = {"train": TRAIN, "val": VAL}
    splits = {name: write(tmp_path / name, videos[0], lists[name]) for name in order}
    first, second = order
    manager.add(first, source(dl.VideoSet(**splits[first])))
    with pytest.raises(dl.ConfigurationError, match=r"'eel'.* 1 in \"val\".* 2 in \"tr") as caught:
        manager.add(second, source(dl.VideoSet(**splits[second])))
    assert list(manager) == [first]

    classes = ast.literal_eval(re.search(r"classes=(\[.*\])", str(caught.value))[1])
    manager.remove(first)
    for name in order:
        found = dl.VideoSet(**splits[name], classes=classes if name == "val" else None)
        manager.add(name, source(found))
    assert manager.run("train")["label"].tolist() == [0, 1, 2]
    assert manager.run("val")["label"].tolist() == [0, 2]


@pytest.mark.parametrize("names", [["cat", "dog"], TRAIN, ["dog", "fox"], [0, 2]])
def test_classes_that_agree_or_are_others_are_accepted(manager, videos, names):
    manager.add("train", rows(videos[0], TRAIN))
    manager.add("val", rows(videos[0], names))
    manager.add("unlabelled", regular(videos[:2]))
    assert list(manager) == ["train", "val", "unlabelled"]


@pytest.mark.parametrize("classes", [VAL, ["eel", "cat"], ["eel", "dog", "cat"], ["ant", *TRAIN]])
def test_given_classes_are_always_accepted(manager, videos, classes):
    manager.add("train", rows(videos[0], TRAIN))
    loader = manager.add("val", rows(videos[0], VAL, classes=classes))
    assert loader.run()["label"].tolist() == list(map(classes.index, VAL))


def test_found_classes_must_follow_given_ones_that_include_them(manager, videos):
    manager.add("pair", rows(videos[0], VAL, classes=VAL))
    manager.add("train", rows(videos[0], TRAIN))
    manager.remove("train")
    manager.add("train", rows(videos[0], TRAIN, classes=TRAIN[::-1]))
    with pytest.raises(dl.ConfigurationError, match=r"classes=\['eel', 'dog', 'cat'\]"):
        manager.add("val", rows(videos[0], TRAIN))


def test_many_classes_are_named_by_their_set(manager, videos):
    names = [f"class {number:03}" for number in range(400)]
    manager.add("train", rows(videos[0], names))
    with pytest.raises(dl.ConfigurationError, match=r'classes=videos\.classes, where.*of "train"'):
        manager.add("val", rows(videos[0], names[1:]))


def test_videos_with_found_and_given_classes_make_one_set(videos):
    train = dl.VideoSet([(videos[0], name) for name in TRAIN])
    val = dl.VideoSet([(videos[1], name) for name in VAL], classes=train.classes)
    assert [video.label for video in dl.VideoSet([*train, *val])] == [0, 1, 2, 0, 2]
