"""Images, and folders of frames, as videos. Pillow writes them, and says what they should show."""

import os
import shutil

import fsspec
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import dali_lifecycle as dl
from dali_lifecycle.video.index import images

from .. import clips
from ..support import plain

KINDS = ["jpg", "png", "webp", "bmp", "tiff"]


def save(path, picture, mode="RGB", orientation=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    if path.suffix in (".jpg", ".webp"):
        options["quality"] = 95
    Image.fromarray(picture).convert(mode).save(path, **options)
    return str(path)


def folder_of_frames(folder, video=0, frames=12):
    for number in range(frames):
        save(folder / f"frame{number}.jpg", clips.picture(video, number, (96, 128)))
    return str(folder)


def smooth():
    rows, columns = np.mgrid[:45, :67]
    return np.stack([rows * 5, columns * 3, 250 - rows - 2 * columns], -1).astype(np.uint8)


def shown(paths):
    found = clips.samples(paths, frames=1, batch_size=1, layout="THWC")
    return [sample["video"][0].numpy().astype(int) for sample in found]


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *((f"a.{kind}", "RGB", {}) for kind in KINDS),
        *((f"a.{kind}", "L", {}) for kind in KINDS),
        *((f"a.{kind}", "P", {}) for kind in ("png", "bmp", "tiff")),
        *((f"a.{kind}", "RGBA", {}) for kind in ("png", "webp", "tiff")),
        ("a.jpg", "CMYK", {}),
        ("a.jpg", "RGB", {"subsampling": 0, "progressive": True}),
        ("a.jpg", "RGB", {"keep_rgb": True, "subsampling": 0}),
        ("a.jpg", "RGB", {"format": "png"}),
        ("a.png", "1", {}),
        ("a.png", "LA", {}),
        ("a.webp", "RGB", {"lossless": True}),
        ("A.TIF", "RGB", {"compression": "tiff_lzw"}),
    ],
)
def test_an_image_is_a_video_of_one_frame(tmp_path, name, mode, options):
    path = save(tmp_path / name, smooth(), mode, **options)
    (video,) = dl.VideoSet(path)
    assert (video.frames, video.height, video.width, video.fps) == (1, 45, 67, 30)
    with Image.open(path) as image:
        assert np.abs(shown([path])[0] - np.array(image.convert("RGB"))).mean() < 1


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff"])
def test_an_image_is_upright_by_its_tag(tmp_path, kind):
    paths = [save(tmp_path / f"{tag}.{kind}", smooth(), orientation=tag) for tag in range(1, 9)]
    for path, found in zip(paths, shown(paths), strict=True):
        with Image.open(path) as image:
            assert np.abs(found - np.array(ImageOps.exif_transpose(image))).mean() < 1


def test_an_animated_png_stays_a_video(tmp_path):
    more = [Image.fromarray(clips.picture(0, number, (96, 128))) for number in (1, 2)]
    path = save(
        tmp_path / "a.png", clips.picture(0, 0, (96, 128)), save_all=True, append_images=more
    )
    assert dl.VideoSet([path])[0].frames == 3


def test_folders_images_and_videos_share_a_batch(tmp_path, videos, left_to_python):
    folder = folder_of_frames(tmp_path / "frames", 3)
    for name in ("notes.txt", "._frame1.jpg"):
        (tmp_path / "frames" / name).write_text("not a frame")
    image = save(tmp_path / "still.jpg", clips.picture(9, 0, (192, 256)))
    found = clips.samples([folder, image, videos[5]], frames=4, stride=3, resize=48)
    assert [clips.stamps(sample["video"]) for sample in found] == [
        [(3, 1), (3, 4), (3, 7), (3, 10)], [(9, 0)] * 4, [(5, 1), (5, 4), (5, 7), (5, 10)],
    ]  # fmt: skip
    assert max(clips.colour_error(sample["video"]) for sample in found) <= 3
    assert not left_to_python


def test_frames_of_other_sizes_and_formats_are_the_same_on_every_route(tmp_path, without_core):
    folder = folder_of_frames(tmp_path / "frames", 3, 4)
    for number, kind in enumerate(KINDS, 4):
        save(tmp_path / f"frames/frame{number}.{kind}", clips.picture(3, number, (64, 200)))
    settings = {"frames": 3, "clip_step": 1, "resize": 60, "crop": (60, 76), "hflip": 0.0}
    found = clips.samples([folder], **settings)
    assert [clips.numbers(sample["video"]) for sample in found] == [
        [n, n + 1, n + 2] for n in range(7)
    ]
    assert max(clips.colour_error(sample["video"]) for sample in found) <= 3
    without_core()
    assert plain(clips.samples([folder], **settings)) == plain(found)


def test_a_folder_plays_at_folder_fps(tmp_path, videos):
    rows = [(folder_of_frames(tmp_path / "frames"), 0, 1.0, 0), (videos[0], 0, 0, 0)]
    frames, video = dl.VideoSet(rows, segments="seconds", folder_fps=4)
    assert (frames.fps, frames.seconds, frames.segment, video.fps) == (4, 3, range(4, 12), 30)
    (found,) = clips.samples([frames.path], frames=6, fps=2, folder_fps=4)
    assert clips.numbers(found["video"]) == [0, 2, 4, 6, 8, 10]
    for wrong in (0, float("nan"), "30", True):
        with pytest.raises(dl.ConfigurationError, match="folder_fps must be a number above 0"):
            dl.VideoSet(rows, folder_fps=wrong)


def test_indexing_reads_one_frame_of_a_folder(tmp_path, monkeypatch):
    read, read_image = [], images.read_image
    monkeypatch.setattr(images, "read_image", lambda *a: read.append(a[1]) or read_image(*a))
    folder = folder_of_frames(tmp_path / "frames")
    assert [dl.VideoSet([folder])[0].frames for _ in range(2)] == [12, 12]
    assert read == ["frame0.jpg"]
    os.remove(f"{folder}/frame11.jpg")
    assert dl.VideoSet([folder])[0].frames == 11


@pytest.mark.parametrize(
    "text",
    [
        "bear 0\ncamel 1\n",
        "bear,animal\ncamel,beast\n",
        "path,label\nbear/,0\ncamel/,1\n",
        "clip_dir,label\nbear,0\ncamel,1\n",
        "bear/frame0.jpg 0\ncamel/frame0.jpg 1\n",
        "bear,bear/frame0.jpg\ncamel,camel/frame0.jpg\n",
        "image,label\nbear/frame0.jpg,bear\ncamel/frame0.jpg,camel\n",
        "path,label,bear\nbear/frame0.jpg,0,x\ncamel/frame0.jpg,1,y\n",
    ],
)
def test_lists_of_folders_and_of_images(tmp_path, text):
    for name in ("bear", "camel"):
        folder_of_frames(tmp_path / name, frames=2)
    (tmp_path / "list.txt").write_text(text)
    frames = 1 if ".jpg" in text else 2
    found = dl.VideoSet(tmp_path / "list.txt")
    assert [(video.label, video.frames) for video in found] == [(0, frames), (1, frames)]


def test_a_folder_of_videos_passes_over_images(tmp_path):
    folder_of_frames(tmp_path / "thumbnails", frames=2)
    with pytest.raises(dl.VideoError, match="folders of frames, are read where a list"):
        dl.VideoSet(tmp_path)
    path = clips.write(tmp_path / "a.mp4")
    assert dl.VideoSet(tmp_path).files == [path]


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_that_is_cut_off_is_refused(tmp_path, kind):
    path = save(
        tmp_path / f"a.{kind}", np.random.default_rng(0).integers(0, 256, (64, 64, 3), "u1")
    )
    os.truncate(path, os.path.getsize(path) * 2 // 3)
    with pytest.raises(dl.VideoError, match=f'a.{kind}" is damaged'):
        dl.VideoSet([path])


@pytest.mark.parametrize("options", [{"compression": "jpeg"}, {"mode": "YCbCr"}], ids=str)
def test_a_tiff_that_would_get_wrong_colours_is_refused(tmp_path, options):
    path = save(tmp_path / "a.tiff", np.zeros((64, 64, 3), "u1"), **options)
    with pytest.raises(dl.VideoError, match="convert it to PNG"):
        dl.VideoSet([path])


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 200), "is damaged or cut off"),
        (lambda path: os.truncate(path, 0), "is empty"),
        (lambda path: path.write_text("<html>"), "is not an image"),
        (lambda path: save(path, smooth(), orientation=6), "has another orientation"),
    ],
)
def test_a_bad_frame_spoils_only_the_clips_that_show_it(tmp_path, harm, cause):
    folder = folder_of_frames(tmp_path / "frames")
    harm(tmp_path / "frames/frame5.jpg")
    with pytest.raises(dl.VideoError, match=f'frames" has the frame "frame5.jpg", which {cause}'):
        clips.samples([folder], frames=4, clip_step=4)
    found = clips.samples([folder], frames=4, clip_step=4, skip_bad=True)
    assert [bool(sample["valid"]) for sample in found] == [True, False, True]
    assert clips.numbers(found[2]["video"]) == [8, 9, 10, 11] and not torch.any(found[1]["video"])


def test_frames_that_were_resized_in_place_are_noticed(tmp_path):
    folder = folder_of_frames(tmp_path / "frames", frames=2)
    dl.VideoSet([folder])
    for number in range(2):
        save(tmp_path / f"frames/frame{number}.jpg", smooth())
    with pytest.raises(dl.VideoError, match="has changed since it was indexed"):
        shown([folder])
    assert shown([folder])[0].shape == (45, 67, 3)


@pytest.mark.parametrize("place", ["tar", "zip", "memory"])
def test_images_and_folders_in_other_storage(tmp_path, place):
    folder_of_frames(tmp_path / "data/frames", 3)
    save(tmp_path / "data/still.png", clips.picture(9, 0, (96, 128)))
    if place == "memory":
        top = f"memory://{tmp_path.name}"
        fsspec.filesystem("memory").put(str(tmp_path / "data"), top, recursive=True)
    else:
        top = shutil.make_archive(tmp_path / "data", place, tmp_path / "data")
    here, there = (
        clips.samples([f"{at}/frames", f"{at}/still.png"], frames=3, storage_options={})
        for at in (tmp_path / "data", top)
    )
    assert plain(there) == plain(here) and clips.numbers(there[0]["video"]) == [4, 5, 6]


def test_a_folder_of_16_bit_pngs_comes_back_exactly(tmp_path, manager):
    depths = np.random.default_rng(0).integers(0, 2**16, (3, 45, 67), np.uint16)
    for number, depth in enumerate(depths):
        Image.fromarray(depth).save(tmp_path / f"{number}.png")

    def sample(video, rng):
        return {"depth": dl.Clip(video, format="gray16")}

    (batch,) = manager.add("data", dl.ClipSource(dl.VideoSet([tmp_path]), sample, batch_size=1))
    assert np.array_equal(batch["depth"][0, :, 0].cpu().numpy(), depths)
