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


def test_a_contact_sheet_refuses_a_batch():
    with pytest.raises(dl.ConfigurationError, match="one clip"):
        dl.contact_sheet(torch.zeros(2, 4, 3, 8, 8))
