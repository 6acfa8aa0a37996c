import pytest

from . import factories
from .samples import RELEASES


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def numbered_arrays(tmp_path_factory):
    return factories.write_arrays(tmp_path_factory.mktemp("numbered"))
