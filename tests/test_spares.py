"""Decoders pass from one video stream to the next. A stand-in source counts them here."""

import pytest
import torch

from dali_lifecycle import Callback
from dali_lifecycle._core.epochs import EpochSize

from .factories import reading


class Decoder:
    closed = False

    def close(self):
        self.closed = True


class Clips:
    """A recipe, its source and its stream in one."""

    kind, size_of_epoch = "video", EpochSize(4, 2, 4)
    takes_spares = True
    broken = False

    def __init__(self, made):
        self.made = made
        self.identity = {}

    collate = None

    def as_source(self, name, budget, epoch_size):
        return self

    def size(self, placement):
        return self.size_of_epoch

    def estimate(self, placement):
        return None

    def open(self, placement, cursor, spares):
        if self.broken:
            raise OSError("no disk")
        if "h264" not in spares:
            self.made.append(spares.setdefault("h264", Decoder()))
        return ClipStream(spares.pop("h264"))


class ClipStream:
    size, spans_epochs = Clips.size_of_epoch, False

    def __init__(self, decoder):
        self.decoder = decoder

    def start(self):
        pass

    def read(self):
        assert not self.decoder.closed
        return {"video": torch.zeros(2)}, None

    def busy_seconds(self):
        return {}

    def close(self, keep=None):
        if keep is None:
            self.decoder.close()
        else:
            keep["h264"] = self.decoder


def test_one_decoder_serves_switches_peeks_and_epochs_until_a_teardown(manager):
    made = []
    train, val = manager.add("train", Clips(made)), manager.add("val", Clips(made))
    list(train), list(train), list(val), train.run(), val.peek_sample(), train.reset(), train.run()
    assert [decoder.closed for decoder in made] == [False]
    train.teardown()
    assert made[0].closed
    val.peek_sample()
    assert [decoder.closed for decoder in made] == [True, True]


def test_decoders_are_closed_before_a_factory_is_called(manager, arrays):
    made = []

    def factory():
        assert all(decoder.closed for decoder in made)
        return reading(arrays)

    clips, other = manager.add("clips", Clips(made)), manager.add("other", factory)
    clips.run(), other.run(), clips.peek_sample()
    assert len(made) == 2 and manager.live == ["other"]


@pytest.mark.parametrize("fault", ["source", "hook"])
def test_a_switch_that_fails_leaves_no_decoder(manager, fault):
    made = []
    train, val = manager.add("train", Clips(made)), manager.add("val", source := Clips(made))
    train.run()
    if fault == "source":
        source.broken = True
    else:
        manager.callbacks.append(callback := Callback())
        callback.on_teardown = lambda *_: 1 / 0
    with pytest.raises((OSError, ZeroDivisionError)):
        val.run()
    assert made[0].closed and manager.live == []
