import pytest

from . import factories


@pytest.fixture(scope="session")
def numbered_arrays(tmp_path_factory):
    return factories.write_arrays(tmp_path_factory.mktemp("numbered"))
