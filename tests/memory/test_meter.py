"""A session's figures with NVML and without."""

import sys
from types import SimpleNamespace
from uuid import UUID

import pytest
import torch

from dali_lifecycle.memory import nvml
from dali_lifecycle.memory.meter import Meter

GPU = torch.device("cuda", 1)


@pytest.fixture
def card(monkeypatch):
    """A GPU as torch shows it."""
    card = SimpleNamespace(free=1000, reserved=300, uuid=UUID(int=77))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card.free, 5000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: card.reserved)
    yield card
    nvml._handles.cache_clear()


def test_nvml_is_asked_for_the_card_by_its_uuid(card, pynvml):
    pynvml.nvmlDeviceGetHandleByUUID = {f"GPU-{card.uuid}": "card"}.__getitem__
    assert Meter(GPU).peak == 0


def test_without_nvml_a_footprint_comes_from_cudas_own_figure(card, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    meter = Meter(GPU)
    meter.sample_if_due()
    meter.begin_teardown()
    card.free, card.reserved = 3000, 100
    meter.end_teardown()
    assert (meter.freed_outside_torch, meter.freed, meter.peak) == (1800, None, None)
