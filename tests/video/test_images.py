"""Images, and folders of frames, as videos. Pillow writes them, and says what they should show."""

import io
import os
import shutil
import struct
import sys

import av
import fsspec
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

import dali_lifecycle as dl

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


def decoded(path, **options):
    def sample(video, rng):
        return {"x": dl.Clip(video, **options)}

    source = dl.ClipSource(dl.VideoSet([path]), sample, batch_size=1, layout="THWC")
    with dl.PipelineManager(seed=0) as manager:
        return manager.add("data", source).run()["x"][0].cpu().numpy()


def with_ffmpeg(path, values, pixels, codec, stored, **options):
    """For the images that Pillow cannot write."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, options=options, pix_fmt=stored)
        stream.height, stream.width = values.shape[:2]
        file.mux(stream.encode(av.VideoFrame.from_ndarray(values, pixels)) + stream.encode())
    return path


def tiled_tiff(path, values):
    """Two tiles of 16 by 16, side by side, straight after the tags."""
    tiles = [values[:, :16].tobytes(), values[:, 16:].tobytes()]
    channels, size = values.shape[2], len(tiles[0])
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 32, 257: 16, 258: (8 * values.itemsize,) * channels, 259: 1, 277: channels})
    tags.update({262: 2 if channels == 3 else 1, 322: 16, 323: 16})
    tags.update({324: (512, 512 + size), 325: (size, size)})
    tags.save(head := io.BytesIO())
    path.write_bytes(head.getvalue().ljust(512, b"\0") + b"".join(tiles))
    return path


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
        ("a.tif", "RGB", {"compression": "jpeg"}),
        ("a.tif", "YCbCr", {"compression": "jpeg"}),
        ("a.tif", "RGB", {"big_tiff": True}),
        ("a.tif", "RGB", {"save_all": True, "append_images": [Image.new("L", (8, 8))]}),
        ("a.tif", "CMYK", {}),
        ("a.tif", "1", {"compression": "group4"}),
        ("a.jpg", "RGB", {"format": "avif"}),
        ("a.jpg", "P", {"format": "gif"}),
        ("a.gif", "L", {}),
        ("a.avif", "RGBA", {}),
        ("a.ppm", "RGB", {}),
        ("a.pgm", "L", {}),
        ("a.jp2", "RGB", {}),
    ],
)
def test_an_image_is_a_video_of_one_frame(tmp_path, name, mode, options):
    path = save(tmp_path / name, smooth(), mode, **options)
    (video,) = dl.VideoSet(path)
    assert (video.frames, video.height, video.width, video.fps) == (1, 45, 67, 30)
    with Image.open(path) as image:
        assert np.abs(shown([path])[0] - np.array(image.convert("RGB"))).mean() < 1


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff", "avif"])
def test_an_image_is_upright_by_its_tag(tmp_path, kind):
    paths = [save(tmp_path / f"{tag}.{kind}", smooth(), orientation=tag) for tag in range(1, 9)]
    for path, found in zip(paths, shown(paths), strict=True):
        with Image.open(path) as image:
            assert np.abs(found - np.array(ImageOps.exif_transpose(image))).mean() < 1


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.png", {}), ("a.png", {"blend": [1, 1, 0, 1], "disposal": [0, 0, 2, 0]}), ("a.gif", {})],
)
def test_an_animation_stays_a_video(tmp_path, name, options):
    frames = np.zeros((4, 16, 16, 3), "u1") + np.eye(4, 3, dtype="u1")[:, None, None] * 200
    frames[3] = frames[1]
    frames[3, :4] = 90
    more = list(map(Image.fromarray, frames[1:]))
    path = save(tmp_path / name, frames[0], save_all=True, append_images=more, **options)
    assert np.array_equal(decoded(path), frames)
    assert np.array_equal(decoded(path, frames=[3]), frames[3:])


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.bmp", "a.tif"])
def test_a_palettes_numbers_are_not_blended(tmp_path, name):
    classes = np.random.default_rng(0).choice(np.array([0, 7, 20], "u1"), (30, 45))
    mask = Image.fromarray(classes)
    mask.putpalette(np.random.default_rng(1).bytes(768))
    mask.save(path := tmp_path / name, optimize=False)
    assert np.array_equal(decoded(path, format="gray")[0, ..., 0], classes)
    small = decoded(path, format="gray", size=(10, 15))
    assert np.array_equal(small[0, ..., 0], classes[1::3, 1::3])
    assert len(np.unique(decoded(path, size=(10, 15))[..., 0])) > 3


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_an_animations_colours_do_not_pass_for_a_mask(tmp_path, name):
    first, second = (Image.fromarray(picture).convert("P") for picture in (smooth(), ~smooth()))
    first.save(tmp_path / name, save_all=True, append_images=[second])
    with pytest.raises(dl.VideoError, match="is an animated GIF or PNG"):
        decoded(tmp_path / name, format="gray")


@pytest.mark.parametrize(("channels", "kind", "format"), [(3, "u1", "rgb24"), (1, "u2", "gray16")])
def test_a_tiff_in_tiles(tmp_path, channels, kind, format):
    values = np.random.default_rng(0).integers(0, np.iinfo(kind).max, (16, 32, channels), kind)
    assert np.array_equal(decoded(tiled_tiff(tmp_path / "a.tif", values), format=format)[0], values)


@pytest.mark.parametrize(
    ("name", "codec", "stored"),
    [
        ("a.png", "png", "rgb48be"),
        ("a.png", "png", "rgba64be"),
        ("a.tif", "tiff", "rgb48le"),
        ("a.ppm", "ppm", "rgb48be"),
    ],
)
def test_16_bit_colour_keeps_its_depth(tmp_path, name, codec, stored):
    values = np.random.default_rng(0).integers(0, 2**16, (16, 32, 4 if "a" in stored else 3), "u2")
    path = with_ffmpeg(tmp_path / name, values, stored[:-2] + "le", codec, stored)
    assert np.array_equal(decoded(path, format="rgb48")[0], values[..., :3])


def test_a_10_bit_avif_keeps_its_depth(tmp_path):
    ramp = np.tile(np.arange(0, 2**16, 128, "u2"), (64, 1))
    path = with_ffmpeg(tmp_path / "a.avif", ramp, "gray16le", "libsvtav1", "yuv420p10le", crf="1")
    assert len(np.unique(decoded(path, format="gray16"))) > 300


def doubled_avif(path):
    """Rewrite an AVIF of 64 by 64 as a grid that shows its picture twice, side by side."""
    tile = path.read_bytes()

    def box(name, body):
        return (len(body) + 8).to_bytes(4, "big") + name + body

    def taken(name):
        at = tile.index(name) - 4
        return tile[at : at + int.from_bytes(tile[at : at + 4], "big")]

    grid, picture = bytes.fromhex("0000 0001 0080 0040"), taken(b"mdat")[8:]
    items = [(b"grid", 1024, grid), (b"av01", 1032, picture), (b"av01", 1032, picture)]
    names, places, uses = (
        bytes.fromhex(h) for h in ("000000000003", "0000000044000003", "0" * 15 + "3")
    )
    for number, (kind, start, data) in enumerate(items, 1):
        names += box(b"infe", struct.pack(">B3xH2x5s", 2, number, kind))
        places += struct.pack(">H2xHII", number, 1, start, len(data))
        uses += struct.pack(">H4B", number, 3, 1 if kind == b"grid" else 2, 3, 4)
    properties = box(b"ispe", struct.pack(">4xII", 128, 64))
    properties += b"".join(map(taken, [b"ispe", b"av1C", b"pixi"]))
    meta = taken(b"hdlr") + taken(b"pitm") + box(b"iloc", places) + box(b"iinf", names)
    meta += box(b"iref", bytes(4) + box(b"dimg", struct.pack(">4H", 1, 2, 2, 3)))
    meta += box(b"iprp", box(b"ipco", properties) + box(b"ipma", uses))
    head = taken(b"ftyp") + box(b"meta", bytes(4) + meta)
    path.write_bytes(head + box(b"mdat", bytes(1016 - len(head)) + grid + picture))
    return path


def test_an_avif_in_tiles(tmp_path):
    tile = smooth().repeat(2, 0)[:64, :64].copy()
    save(path := tmp_path / "a.avif", tile, quality=95)
    assert np.abs(shown([doubled_avif(path)])[0] - np.hstack([tile, tile])).mean() < 3
    deep = with_ffmpeg(tmp_path / "deep.avif", tile, "rgb24", "libsvtav1", "yuv420p10le")
    with pytest.raises(dl.VideoError, match="is an AVIF of over 8 bits in tiles"):
        dl.VideoSet([doubled_avif(deep)])


def test_a_heic_in_tiles(tmp_path):
    heif = pytest.importorskip("pillow_heif", "1.9")
    picture = smooth().repeat(4, 0).repeat(4, 1)
    heif.from_pillow(Image.fromarray(picture)).save(path := tmp_path / "a.heic", tile_size=128)
    assert b"grid" in path.read_bytes()
    assert np.abs(shown([path])[0] - picture).mean() < 3


def test_heic_without_its_decoder_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "a.heic").write_bytes(struct.pack(">I12s8s", 24, b"ftypheic", b"mif1heic"))
    with pytest.raises(dl.VideoError, match=r"is a HEIC image, which needs .*pillow-heif"):
        dl.VideoSet([tmp_path / "a.heic"])


def test_grey_jpeg_is_the_same_on_every_route(tmp_path, left_to_python, without_core):
    paths = [save(tmp_path / "a.jpg", smooth(), "L")]
    found = clips.samples(paths, frames=1, resize=30)
    assert not left_to_python
    without_core()
    assert plain(clips.samples(paths, frames=1, resize=30)) == plain(found)


def test_a_preview_is_no_frame_of_its_folder(tmp_path):
    folder = folder_of_frames(tmp_path / "frames", frames=2)
    for name in ("frames/preview.gif", "masks/0.gif", "masks/1.gif", "masks/2.gif"):
        save(tmp_path / name, smooth())
    assert [video.frames for video in dl.VideoSet([folder, tmp_path / "masks"])] == [2, 3]


@pytest.mark.parametrize("header", ["path,label\n", "image,label\n", ""])
@pytest.mark.parametrize("place", ["tar", "zip", "memory"])
def test_a_table_names_images_in_other_storage(tmp_path, place, header):
    for number, name in enumerate(["a.jpg", "b.png"]):
        save(tmp_path / "data" / name, clips.picture(number, 0, (96, 128)))
    if place == "memory":
        top = f"memory://{tmp_path.name}"
        fsspec.filesystem("memory").put(str(tmp_path / "data"), top, recursive=True)
    else:
        top = os.path.basename(shutil.make_archive(tmp_path / "data", place, tmp_path / "data"))
    (tmp_path / "list.csv").write_text(f"{header}{top}/a.jpg,4\n{top}/b.png,5\n")
    found = clips.samples(tmp_path / "list.csv", frames=1, storage_options={})
    assert [(int(s["label"]), clips.stamps(s["video"])) for s in found] == [
        (4, [(0, 0)]), (5, [(1, 0)]),
    ]  # fmt: skip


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
    folder = folder_of_frames(tmp_path / "frames")
    opened, os_open = [], os.open
    monkeypatch.setattr(os, "open", lambda *a, **k: opened.append(str(a[0])) or os_open(*a, **k))
    assert [dl.VideoSet([folder])[0].frames for _ in range(2)] == [12, 12]
    assert [path for path in opened if path.endswith(".jpg")] == [f"{folder}/frame0.jpg"]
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


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("kind", [*KINDS, "gif", "avif", "ppm"])
def test_an_image_that_is_cut_off_is_refused(tmp_path, monkeypatch, kind, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    path = save(
        tmp_path / f"a.{kind}", np.random.default_rng(0).integers(0, 256, (64, 64, 3), "u1")
    )
    os.truncate(path, os.path.getsize(path) * 2 // 3)
    with pytest.raises(dl.VideoError, match=f'a.{kind}" is damaged'):
        dl.VideoSet([path])


def test_a_pngs_checksum_counts(tmp_path):
    save(path := tmp_path / "a.png", smooth())
    data = bytearray(path.read_bytes())
    data[-13] ^= 1
    path.write_bytes(data)
    with pytest.raises(dl.VideoError, match="is damaged"):
        dl.VideoSet([path])


@pytest.mark.parametrize(
    ("name", "write", "kind"),
    [
        ("a.tif", lambda path: save(path, smooth(), "F"), "is a TIFF of floats"),
        ("a.tif", Image.new("I", (8, 8), 70000).save, "is a TIFF of numbers outside"),
        (
            "a.tif",
            lambda path: with_ffmpeg(
                path, smooth(), "rgb24", "tiff", "yuv420p", compression_algo="raw"
            ),
            "is an uncompressed TIFF in YCbCr",
        ),
        ("a.tif", lambda path: tiled_tiff(path, np.ones((16, 32, 3), "u2")), "TIFF in tiles"),
        ("a.tif", lambda path: tiled_tiff(path, np.ones((16, 32, 1), "u8")), "kind of image"),
        ("a.png", Image.new("1", (16385, 1)).save, "is 16385x1, past the limit"),
        ("a.jpg", Image.new("L", (16385, 1)).save, "is 16385x1, past the limit"),
        (
            "a.webp",
            lambda path: save(
                path, smooth(), save_all=True, append_images=[Image.new("RGB", (67, 45))]
            ),
            "is an animated WebP",
        ),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_kind(tmp_path, name, write, kind):
    write(tmp_path / name)
    with pytest.raises(dl.VideoError, match=kind):
        dl.VideoSet([tmp_path / name])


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


def test_an_image_that_is_turned_during_a_run_is_noticed(tmp_path, manager):
    videos = dl.VideoSet([save(tmp_path / "a.jpg", smooth())])
    save(tmp_path / "a.jpg", smooth(), orientation=6)
    with pytest.raises(dl.VideoError, match="has changed since it was indexed"):
        manager.add("data", dl.VideoSource(videos, frames=1, batch_size=1)).run()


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
