"""The timeline and the contact sheet."""

import threading

import pytest
import torch

import dali_lifecycle as dl

from .factories import shuffled


def test_a_timeline_marks_sessions_and_samples_only_while_asked(manager, arrays, tmp_path):
    names = ["train", "_$val^$ <b>"]
    for name in names:
        manager.add(name, shuffled(arrays))
    threads = threading.active_count()
    with dl.MemoryTimeline(manager, interval=0.001) as timeline:
        for name in names * 2:
            with manager.session(name) as loader:
                list(loader)
    assert threading.active_count() == threads and manager.callbacks == []
    assert [span.name for span in timeline.spans] == names * 2
    edges = [edge for span in timeline.spans for edge in span[1:]]
    assert edges == sorted(edges) and timeline.peak > 0 and len(timeline.samples) > 2
    (axes,) = timeline.plot(tmp_path / "memory.png").axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == names
    assert (tmp_path / "memory.png").read_bytes()[:4] == timeline._repr_png_()[:4] == b"\x89PNG"


def test_a_timeline_samples_a_session_that_its_thread_misses(manager, arrays):
    loader = manager.add("data", shuffled(arrays))
    with dl.MemoryTimeline(manager, interval=3600) as timeline, manager.session("data"):
        loader.run()
        running = len(timeline.samples)
        list(loader)
        assert (running, len(timeline.samples)) == (2, 3)
    (span,) = timeline.spans
    times = [at for at, _ in timeline.samples]
    assert (
        times == sorted(times) and [span.start <= at <= span.end for at in times].count(True) == 3
    )


@pytest.mark.parametrize("layout", ["TCHW", "THWC", "CTHW"])
def test_a_contact_sheet_shows_each_frame(manager, long_video, layout):
    source = dl.VideoSource([long_video], frames=10, batch_size=1, layout=layout)
    sample = manager.add("data", source).peek_sample()
    shown = [axes.images[0].get_array().data for axes in dl.contact_sheet(sample).axes]
    expected = sample["video"].cpu().permute(*map(layout.index, "THWC")) / 255
    assert torch.equal(torch.stack(list(map(torch.from_numpy, shown))), expected)


@pytest.mark.parametrize("layout", ["TCHW", "THWC", "CTHW"])
def test_a_contact_sheet_of_a_batch_has_a_labelled_row_for_each_clip(manager, videos, layout):
    rows = zip(videos, ["run", "$_^$", "run"], strict=False)
    source = dl.VideoSource(rows, frames=7, batch_size=3, layout=layout, resize=16)
    batch = manager.add("data", source).run()
    figure = dl.contact_sheet(batch, columns=4, classes=source.classes)
    assert [axes.get_title() for axes in figure.axes] == ["run", "$_^$", "run"]
    for axes, clip in zip(figure.axes, batch["video"].cpu(), strict=True):
        frames = clip.permute(*map(layout.index, "THWC"))[::2] / 255
        assert torch.equal(
            torch.from_numpy(axes.images[0].get_array().data), torch.hstack([*frames])
        )
    assert figure._repr_png_().startswith(b"\x89PNG")


CLIPS = torch.zeros(2, 1, 3, 8, 8)


@pytest.mark.parametrize(
    ("batch", "titles"),
    [
        (CLIPS, ["", ""]),
        ((CLIPS, torch.tensor([-1, 1])), ["-1", "b"]),
        ([CLIPS, ("A cat.", "A dog.")], ["A cat.", "A dog."]),
        ({"video": CLIPS, "label": torch.tensor([[0.3, 0, 0.7], [0, 1, 0]])}, ["a, c", "b"]),
        ({"video": CLIPS, "label": torch.eye(3)[1:] * 0.9 + 0.1 / 3}, ["b", "c"]),
        ({"video": CLIPS, "label": torch.tensor(2), "valid": torch.tensor(True)}, ["c", "c"]),
        ([CLIPS, CLIPS], ["", ""]),
        ([[CLIPS] * 3, [torch.tensor([2, 0])] * 3, {}], ["c", "a"]),
        ({"video": CLIPS, "label": [0, 1], "valid": [True, False]}, ["a", "b (not valid)"]),
    ],
)
def test_the_labels_of_a_contact_sheet(batch, titles):
    assert [axes.get_title() for axes in dl.contact_sheet(batch, classes=[*"abc"]).axes] == titles


@pytest.mark.parametrize("other", [CLIPS[0, 0], CLIPS[None], CLIPS[:0], {"slow": CLIPS}, []])
def test_a_contact_sheet_refuses_what_is_no_clip(other):
    with pytest.raises(dl.ConfigurationError, match="a clip or a batch"):
        dl.contact_sheet(other)
