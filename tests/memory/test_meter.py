"""A session's figures where NVML, or torch's knowledge of the card's UUID, is missing."""

import ctypes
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
    """A GPU as torch 2.4 shows it, and its driver."""
    card = SimpleNamespace(free=1000, reserved=300, uuid=UUID(int=77))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card.free, 5000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: card.reserved)
    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGet=lambda handle, index: index != GPU.index,
        cuDeviceGetUuid_v2=lambda buffer, handle: setattr(buffer, "raw", card.uuid.bytes),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    yield card
    nvml._uuid_from_driver.cache_clear()
    nvml._handle.cache_clear()


def test_the_driver_tells_the_uuid_where_torch_does_not(card, pynvml):
    assert nvml.card_id(GPU) == str(card.uuid) and nvml.card_id(torch.device("cuda", 5)) is None
    assert Meter(GPU).peak == 0


def test_without_nvml_a_footprint_comes_from_cudas_own_figure(card, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    meter = Meter(GPU)
    meter.sample_if_due()
    meter.begin_teardown()
    card.free, card.reserved = 3000, 100
    meter.end_teardown()
    assert (meter.freed_outside_torch, meter.freed, meter.peak) == (1800, None, None)
