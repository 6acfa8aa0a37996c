"""Each of the sets that are joined keeps its own way to its files."""

import pytest

import dali_lifecycle as dl

from .conftest import epoch
from .test_own_index import command


def test_each_set_keeps_its_storage_options_and_index(data, site, web, bucket):
    command("index", data, "--output", site / "index")
    bucket.upload(site)
    parts = [
        dl.VideoSet(f"{bucket.url}/data", storage_options=bucket.options),
        dl.VideoSet(f"{web.url}/data", index=f"{web.url}/index"),
        data,
    ]
    assert epoch(parts) == epoch([data] * 3)


def test_a_url_that_may_name_two_files_is_refused(data, web):
    def at(query):
        return dl.VideoSet(f"{web.url}/data/cat/{min((data / 'cat').iterdir()).name}?take={query}")

    assert len(dl.VideoSet([at(1), at(1)])) == 2
    with pytest.raises(dl.ConfigurationError, match="may name different files"):
        dl.VideoSet([at(1), at(2)])
