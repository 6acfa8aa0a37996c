import pytest

from dali_lifecycle.pipelines.reader import feed

from . import cases


@pytest.fixture(scope="session")
def case_videos(tmp_path_factory):
    return cases.make_videos(tmp_path_factory.mktemp("cases"))


@pytest.fixture
def among_videos(case_videos, tmp_path, monkeypatch):
    """Work in a folder of its own, in which the cases' relative paths hold."""
    (tmp_path / "root").symlink_to(case_videos / "root")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["small batches", "large batches"])
def either_size(request, monkeypatch):
    """Large batches take another way through a pipeline. Here all count as large, or none."""
    if request.param == "large batches":
        monkeypatch.setattr(feed, "LARGE_BATCH_BYTES", 0)
