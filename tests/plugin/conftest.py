import pytest
from nvidia.dali.plugin import pytorch as dali

from dali_lifecycle.plugin import pytorch as ours


@pytest.fixture(autouse=True)
def quiet(caplog):
    """DALI logs each reset() in mid-epoch."""
    caplog.set_level("ERROR")


@pytest.fixture
def both():
    """DALI's class of that name, and ours."""
    return lambda name="DALIGenericIterator": (getattr(dali, name), getattr(ours, name))
