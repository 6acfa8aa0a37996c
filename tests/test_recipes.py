"""The code of docs/recipes.md, run as it stands on small made-up data sets."""

import json
import re
import runpy
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dali_lifecycle import PipelineManager, VideoSet, VideoSource

from . import clips
from .clips import numbers, stamps
from .support import ROOT, plain

PAGE = (ROOT / "docs/recipes.md").read_text()
CODE = {
    section.split("\n")[0]: "".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
    for section in re.split(r"^(?:#|###) ", PAGE, flags=re.MULTILINE)[1:]
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a recipe in an empty folder, and return its variables."""
    monkeypatch.chdir(tmp_path)
    managers = []

    def run(title, **variables):
        exec(CODE["Recipes"], variables)
        managers.append(variables["manager"])
        exec(compile(CODE[title], title, "exec"), variables)
        return variables

    yield run
    for manager in managers:
        manager.close()


@pytest.fixture
def lay_out(run, videos):
    """Put the videos with the ids 0, 1, ... at these paths, and write these texts."""

    def lay_out(paths, texts):
        for name in [*paths, *texts]:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
        for video, path in zip(videos, paths, strict=False):
            shutil.copy(video, path)
        for name, text in texts.items():
            Path(name).write_text(text)

    return lay_out


def shown(videos, *keys):
    """The id of each video as its pixels tell it, with these keys of its sample."""
    with PipelineManager() as manager:
        batch = manager.add("data", VideoSource(videos, frames=2, batch_size=8)).run()
    values = (batch[key] if isinstance(batch[key], list) else batch[key].tolist() for key in keys)
    return list(zip(clips.ids(batch), *values, strict=True))


def each(loader):
    """The samples of one epoch, whose values are tensors or lists of text."""
    return [
        {key: value[row] for key, value in batch.items()}
        for batch in loader
        for row in range(len(batch["valid"]))
    ]


def test_every_recipe_has_a_test():
    tests = Path(__file__).read_text()
    assert [title for title in CODE if f'"{title}"' not in tests] == []
    assert PAGE.count("```python") == len(CODE)


def test_kinetics(run, lay_out):
    table = (
        "label,youtube_id,time_start,time_end,split\n"
        'zumba,-3B32lodo2M,59,69,train\nzumba,gone,0,10,train\n"playing (cards)",0012,0,10,train\n'
    )
    paths = ["train/-3B32lodo2M_000059_000069.mp4", "train/0012_000000_000010.mp4"]
    lay_out(paths, {"train.csv": table})
    videos = run("Kinetics")["videos"]
    assert videos.classes == ["playing (cards)", "zumba"]
    assert shown(videos, "label", "index") == [(0, 1, 0), (1, 0, 2)]


def test_something_something(run, lay_out):
    rows = [
        {"id": "78", "label": "lifting a cup", "template": "Lifting [something]"},
        {"id": "42", "label": "a pen falling", "template": "[Something] falling, slowly"},
    ]
    classes = {"Something falling, slowly": "0", "Holding something": "1", "Lifting something": "2"}
    texts = {"labels/train.json": json.dumps(rows), "labels/labels.json": json.dumps(classes)}
    lay_out(["videos/78.webm", "videos/42.webm"], texts)
    videos = run("Something-Something")["videos"]
    assert shown(videos, "label", "caption") == [(0, 2, "lifting a cup"), (1, 0, "a pen falling")]


def test_jester(run, lay_out):
    texts = {
        "jester-v1-train.csv": "34870;Thumb Up\n5;Swiping Left\n",
        "jester-v1-labels.csv": "Swiping Left\nSwiping Right\nThumb Up\n",
    }
    lay_out([], texts)
    for video, name in enumerate(["34870", "5"]):
        Path(f"20bn-jester-v1/{name}").mkdir(parents=True)
        for frame in range(3):
            picture = Image.fromarray(clips.picture(video, frame, (96, 128)))
            picture.save(f"20bn-jester-v1/{name}/{frame + 1:05}.jpg")
    assert shown(run("Jester")["videos"], "label") == [(0, 2), (1, 0)]


def test_charades(run, lay_out):
    table = (
        "id,script,actions,length\n"
        '46GP8,"A person cooks, then sits.",c092 11.90 21.20;c147 0.00 12.60;c092 1.0 2.0,24.83\n'
        "N11GT,Nothing happens.,,18.33\n"
    )
    paths = ["Charades_v1_480/46GP8.mp4", "Charades_v1_480/N11GT.mp4"]
    lay_out(paths, {"Charades_v1_train.csv": table})
    busy = [float(number in (92, 147)) for number in range(157)]
    assert shown(run("Charades")["videos"], "label") == [(0, busy), (1, [0.0] * 157)]


def test_epic_kitchens(run, lay_out):
    texts = {
        "EPIC_100_train.csv": (
            "participant_id,video_id,start_timestamp,stop_timestamp,verb,verb_class,noun_class\n"
            "P01,P01_01,00:00:00.10,00:00:00.16,open,1,3\n"
            "P01,P01_01,00:00:00.30,00:00:00.36,take,0,8\n"
        ),
        "EPIC_100_verb_classes.csv": (
            "id,key,instances,category\n0,take,\"['get', 'grab']\",get\n1,open,['open'],access\n"
        ),
    }
    lay_out(["P01/videos/P01_01.MP4"], texts)
    videos = run("EPIC-Kitchens")["videos"]
    assert videos.classes == ["take", "open"]
    assert shown(videos, "label", "noun", "start") == [(0, 1, 3, 3), (0, 0, 8, 9)]


def test_ucf101(run, lay_out):
    texts = {
        "classInd.txt": "1 Archery\r\n2 Biking\r\n",
        "trainlist01.txt": "Archery/a.avi 1\r\nBiking/b.avi 2\r\n",
        "testlist01.txt": "Biking/c.avi\r\n",
    }
    lay_out([f"UCF-101/{path}.avi" for path in ("Archery/a", "Biking/b", "Biking/c")], texts)
    made = run("UCF101")
    assert shown(made["videos"], "label") == [(0, 0), (1, 1)]
    assert shown(made["test_videos"], "label") == [(2, 1)]


def test_hmdb51(run, lay_out):
    texts = {
        "testTrainMulti_7030_splits/brush_hair_test_split1.txt": "#1_a.avi 1 \nb.avi 2 \n",
        "testTrainMulti_7030_splits/brush_hair_test_split2.txt": "#1_a.avi 2 \nb.avi 1 \n",
        "testTrainMulti_7030_splits/wave_test_split1.txt": "c.avi 0 \nd.avi 1 \n",
    }
    paths = ["brush_hair/#1_a", "brush_hair/b", "wave/c", "wave/d"]
    lay_out([f"hmdb51/{path}.avi" for path in paths], texts)
    videos = run("HMDB51")["videos"]
    assert (videos.classes, shown(videos, "label")) == (["brush_hair", "wave"], [(0, 0), (3, 1)])


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_hugging_face(run, lay_out, name):
    texts = {
        "train/metadata.csv": 'file_name,text\na.mp4,"A dog runs, fast."\nb.mp4,1984\n',
        "train/metadata.jsonl": (
            '{"file_name": "a.mp4", "text": "A dog runs, fast."}\n'
            '{"file_name": "b.mp4", "text": "1984"}\n'
        ),
    }
    lay_out(["train/a.mp4", "train/b.mp4"], {f"train/{name}": texts[f"train/{name}"]})
    made = run("Hugging Face video folder")
    assert shown(made["videos"], "caption") == [(0, "A dog runs, fast."), (1, "1984")]


@pytest.fixture(scope="module")
def long_videos(long_video):
    return VideoSet([(long_video, label) for label in (0, 1, 2)])


def test_buckets(run, tmp_path):
    shapes = [((128, 224), 20), ((224, 128), 17), ((96, 96), 20), ((128, 224), 20), ((96, 96), 16)]
    rows = [
        {"path": clips.write(tmp_path / f"{n}.mp4", n, frames, size), "text": f"video {n}"}
        for n, (size, frames) in enumerate(shapes)
    ]
    videos = VideoSet(rows, columns={"path": "path", "caption": "text"})
    sizes = {}
    for one in each(run("Text to video in aspect-ratio buckets", videos=videos)["loader"]):
        assert -1 <= one["video"].min() < -0.9 and 0.9 < one["video"].max() <= 1.001
        found = stamps((one["video"].transpose(0, 1) + 1) * 127.5)
        video, start = found[0]
        assert found == [(video, start + step) for step in range(17)]
        assert one["caption"] == f"video {video}"
        sizes[video] = tuple(one["video"].shape[-2:])
    assert sizes == {0: (256, 448), 1: (448, 256), 2: (320, 320), 3: (256, 448)}


def test_two_views(run, long_videos):
    pytest.importorskip("torchvision.transforms.v2", exc_type=ImportError)
    title = "Two views with torchvision's transforms"
    first, again = (run(title, videos=long_videos)["loader"].run() for _ in range(2))
    assert first["video"].shape == (3, 2, 8, 3, 112, 112)
    assert not any(torch.equal(*views) for views in first["video"])
    assert plain(first) == plain(again)


def test_multi_crop(run, tmp_path):
    # Red tells the frame's number, and green the column.
    pictures = np.zeros((32, 96, 128, 3), np.uint8)
    pictures[..., 0] = 8 * np.arange(32)[:, None, None]
    pictures[..., 1] = 2 * np.arange(128)
    videos = VideoSet([clips.encode(tmp_path / "a.mp4", pictures)] * 2)
    batch = run("Multi-crop", videos=videos)["loader"].run()
    assert [crop.shape for crop in batch["large"]] == [(2, 8, 3, 224, 224)] * 2
    assert [crop.shape for crop in batch["small"]] == [(2, 8, 3, 96, 96)] * 4
    crops = [crop[0].float().cpu() for crop in batch["large"] + batch["small"]]
    frames = [(crop[:, 0].mean((1, 2)) / 8).round().tolist() for crop in crops]
    assert frames == [[frames[0][0] + 4 * step for step in range(8)]] * 6
    widths = [(crop[0, 1].max() - crop[0, 1].min()) / 2 for crop in crops]
    assert min(widths[:2]) > 96 * 0.4**0.5 - 4 and max(widths[2:]) < 96 * 0.4**0.5 + 4


def test_slowfast(run, tmp_path):
    pictures = [np.full((96, 128, 3), 3 * number, np.uint8) for number in range(80)]
    videos = VideoSet([(clips.encode(tmp_path / "a.mp4", pictures), 5)])
    batch = run("SlowFast's two rates", videos=videos)["loader"].run()
    assert (batch["slow"].shape, batch["label"].tolist()) == ((1, 3, 8, 224, 224), [5])
    slow, fast = (batch[key].float().mean((0, 1, 3, 4)).cpu() / 3 for key in ("slow", "fast"))
    assert torch.allclose(slow, fast[0] + 8 * torch.arange(8), atol=0.9)
    assert torch.allclose(fast, fast[0] + 2 * torch.arange(32), atol=0.9)


def test_balanced_classes(run, videos):
    rows = [("gone.mp4", 1), *[(videos[0], 0)] * 95, *[(videos[1], 1)] * 5]
    loader = run("Balanced classes", videos=VideoSet(rows, skip_bad=True))["loader"]
    counts = Counter(one["label"].item() for one in each(loader))
    assert counts.total() == 100 and 35 <= counts[1] <= 65


def test_lerobot(run):
    """A square's column and distance tell the episode and the step that a frame is from."""
    pytest.importorskip("pyarrow")
    data = runpy.run_path(str(ROOT / "examples/lerobot_v3_data.py"))
    data["make_dataset"](Path("robot"))
    near, far, shift = data["NEAR"] + data["SHIFT"], data["FAR"] + data["SHIFT"], data["SHIFT"]
    seen = []
    for one in each(run("A LeRobot v3 data set")["loader"]):
        before, now = ((frame[0, 48] > 128).nonzero()[0].item() for frame in one["top"])
        code = one["depth"].cpu().numpy()[1, 0, 48, now + 16]
        metres = near * (far / near) ** (code / 4095) - shift
        seen.append((now, before, round(20 * metres), round(one["action"][0].item())))
    assert sorted(seen) == sorted(
        (6 * episode + 4 * n, 6 * episode + 4 * max(0, n - 2), 20 + 4 * episode + n, 4 * left)
        for episode, length in enumerate(data["LENGTHS"])
        for n, left in enumerate(reversed(range(length)))
    )


def test_a_long_video(run, long_video):
    made = run("Features of a long video, with its tail", videos=VideoSet(long_video))
    found = each(made["loader"])
    assert [one["start"].item() for one in found] == list(range(0, 100, 16))
    assert [n for one in found for n in numbers(one["video"][one["mask"]])] == list(range(100))
    assert numbers(found[-1]["video"]) == [96, 97, 98] + [99] * 13


def test_colour_jitter(run, long_videos):
    first, again = (run("Colour jitter", videos=long_videos)["loader"].run() for _ in range(2))
    colours = first["video"][..., 84, 28].float()  # A spot that is the same in all frames.
    assert (colours - colours[:, :1]).abs().max() < 8
    assert (colours[:, 0] - colours[0, 0]).abs().max() > 12
    assert plain(first) == plain(again)


def test_rand_augment_with_mixup(run, long_videos):
    first, again = (run("RandAugment with mixup", videos=long_videos)["loader"] for _ in range(2))
    batch = first.run()
    assert batch["video"].shape == (3, 8, 3, 112, 112)
    assert (batch["label"] > 0).sum(1).tolist() == [2] * 3
    assert batch["label"].sum(1).tolist() == pytest.approx([1] * 3)
    assert plain(batch) == plain(again.run())


def test_mixing_data_sets(run, lay_out, videos):
    lay_out(["own/jump/a.mp4"], {})
    rows = [("gone.mp4", "run")] * 99 + [(videos[1], "run")] * 99
    made = run("Mixing data sets", videos=VideoSet(rows, skip_bad=True))
    counts = Counter(made["joined"].classes[one["label"]] for one in each(made["loader"]))
    assert counts.total() == 100 and 12 <= counts["jump"] <= 38


def test_changing_the_resolution(run, videos):
    title, found = "Changing the resolution during a run", VideoSet(videos[:10])
    made, steps = run(title, videos=found), []
    made["train"](lambda batch: steps.append((batch, made["manager"].state_dict())))
    assert [batch["video"].shape[-1] for batch, _ in steps] == [64, 64, 96, 96, 128, 128, 128]
    for done in (2, 3, 5):
        made, rest = run(title, videos=found), []
        made["manager"].load_state_dict(steps[done - 1][1])
        made["train"](rest.append)
        assert plain(rest) == plain([batch for batch, _ in steps[done:]])
