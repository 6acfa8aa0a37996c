import pytest
import torch

from dali_lifecycle.video import engine
from dali_lifecycle.video.decoding import capabilities

from .nvdec import LIBRARY, Watched


@pytest.fixture
def nvdec(monkeypatch):
    """Managers on the default device use hardware decoders: the card's, or else a stand-in's."""
    if torch.cuda.is_available():
        watched = Watched(capabilities.nvdec_library())
    else:
        watched = Watched(LIBRARY)
        monkeypatch.setattr(engine, "query_card", lambda *_: capabilities.ASSUMED_CARD)
    monkeypatch.setattr(capabilities, "nvdec_library", lambda: watched)
    return watched


@pytest.fixture(params=["software", "hardware"])
def route(request):
    """The device for a manager that decodes in each of the two ways."""
    if request.param == "software":
        return "cpu"
    request.getfixturevalue("nvdec")
    return "cuda" if torch.cuda.is_available() else "cpu"
