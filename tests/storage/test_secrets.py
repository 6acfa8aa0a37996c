"""Who gets the headers, logins and cookies, what a table may name, and what messages show."""

import os
from contextlib import closing

import pytest

import dali_lifecycle as dl

from ..reader import graphs
from .conftest import epoch, write_tar
from .servers import WebServer
from .stores import SIGNATURE

OPTIONS = [
    {"headers": {"Authorization": "Bearer SECRET"}},
    {"headers": {"X-Api-Key": "SECRET"}},
    {"cookies": {"session": "SECRET"}},
    {"params": {"key": "SECRET"}},
    {"client_kwargs": {"headers": {"X-Api-Key": "SECRET"}}},
    {"client_kwargs": {"cookies": {"session": "SECRET"}}},
]


@pytest.fixture
def other(site, web):
    with closing(WebServer(str(site))) as server:
        yield server


def told(server):
    """Whether its requests had the secret: a set of True and False."""
    return {"SECRET" in text for text in server.heard}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("way", ["remote table", "root", "redirect"])
def test_only_the_named_host_gets_the_secrets(data, web, other, options, way):
    rows = [f"{web.url}/data/cat/a.mp4", f"{other.url}/data/cat/b.mp4"]
    (data / "list.txt").write_text("\n".join(rows))
    if way == "redirect":
        web.fault = lambda path: (307, {"Location": other.url + path.partition("?")[0]})
        assert epoch(rows[0], storage_options=options)
    elif way == "root":
        assert epoch(data / "list.txt", root=web.url, storage_options=options)
    else:
        assert epoch(f"{web.url}/data/list.txt", storage_options=options)
    assert told(web) == {True} and told(other) == {False}


def test_a_local_table_with_one_host_gets_them_and_one_with_two_is_refused(data, web, other):
    rows, options = [f"{web.url}/data/cat/a.mp4", f"{other.url}/data/cat/b.mp4"], OPTIONS[0]
    (data / "list.txt").write_text("\n".join(rows))
    for videos in (data / "list.txt", f"file://{data}/list.txt", rows):
        with pytest.raises(dl.ConfigurationError, match=r"2 hosts.*root="):
            dl.VideoSet(videos, storage_options=options)
    assert not web.requests and not other.requests
    (data / "list.txt").write_text(rows[0])
    assert epoch(data / "list.txt", storage_options=options) and told(web) == {True}
    assert len(dl.VideoSet(rows, storage_options={"headers": {"User-Agent": "ours"}})) == 2


def test_joined_sets_keep_their_own_secrets(data, web, other):
    first = dl.VideoSet(f"{web.url}/data/cat/a.mp4", storage_options=OPTIONS[0])
    second = dl.VideoSet(f"{other.url}/data/cat/b.mp4", storage_options={"headers": {"Key": "2"}})
    assert epoch([*first, *second]) == epoch([data / "cat/a.mp4", data / "cat/b.mp4"])
    assert told(web) == {True} and told(other) == {False} and "Key: 2" in other.heard[-1]


def test_a_stores_token_does_not_go_to_a_row_elsewhere(data, hub, other):
    (data / "list.txt").write_text(f"cat/a.mp4\n{other.url}/data/cat/b.mp4")
    options = hub.options | {"token": hub.token}
    assert len(dl.VideoSet(f"{hub.top}/data/list.txt", storage_options=options)) == 2
    assert other.heard and hub.token not in str(other.heard)


def test_a_login_follows_a_redirect_only_within_its_host(data, web, other):
    moves = {"/a.mp4": "b.mp4", "/b.mp4": f"{web.url}/c.mp4"}
    last = f"{other.url}/data/dog/e f.webm"
    web.fault = lambda path: (302, {"Location": moves.get(path, last)})
    assert epoch(web.url.replace("://", "://me:word@") + "/a.mp4")
    assert [bool(login) for _, _, login in web.requests] == [True] * 3
    assert {login for _, _, login in other.requests} == {None}


def test_a_signed_target_serves_as_it_was_given_until_it_expires(data, web, other):
    web.fault = lambda path: (302, {"Location": f"{other.url}{path}?{SIGNATURE}{turn}"})
    other.fault = lambda path: None if path.endswith(f"?{SIGNATURE}{turn}") else 403
    turn, expected = 0, epoch(data / "cat/a.mp4")
    videos = dl.VideoSet(f"{web.url}/data/cat/a.mp4")
    assert epoch(videos) == expected and len(web.requests) == 1
    turn = 1
    assert epoch(videos) == expected
    web.requests.clear()
    assert epoch(videos) == expected and not web.requests


def test_endless_redirects_are_an_error(web):
    web.fault = lambda path: (302, {"Location": path})
    with pytest.raises(dl.StorageError, match="redirects more than"):
        dl.VideoSet(f"{web.url}/a.mp4")


@pytest.mark.parametrize("form", ["{}", "file://{}", "FILE://{}", "local://{}", "{}.tar/a.mp4"])
def test_a_table_at_a_url_names_no_local_file(data, web, form):
    row = form.format(data / "cat/a.mp4")
    (data / "list.csv").write_text(f"path,label\ncat/b.mp4,0\n{row},1\n")
    (data / "list.txt").write_text(f"{row} 1\n")
    shard = {"0.mp4": data / "cat/b.mp4", "0.json": {"file": row}}
    write_tar(data / "a.tar", shard)
    settings = {"storage_options": {}}
    with pytest.raises(dl.ListError, match=r"line 3.*no local file"):
        dl.VideoSet(f"{web.url}/data/list.csv", **settings)
    with pytest.raises(dl.ListError, match="no local file"):
        dl.VideoSet(f"{web.url}/data/a.tar", columns={"path": "file"}, **settings)
    with pytest.raises(dl.ListError, match="no local file"):
        graphs.reading(None, 2, file_list=f"{web.url}/data/list.txt", **settings).run()


def test_a_local_root_opens_only_its_own_folder_to_such_a_table(data, web):
    url, root = f"{web.url}/data/list.txt", data / "cat"
    (data / "list.txt").write_text(f"a.mp4\n{root}/b.mp4")
    assert dl.VideoSet(url, root=root).files == [f"{root}/a.mp4", f"{root}/b.mp4"]
    for row in ("../dog/g.mp4", os.fspath(data / "dog/g.mp4"), "~/a.mp4"):
        (data / "list.txt").write_text(f"a.mp4\n{row}")
        with pytest.raises(dl.ListError, match="no local file"):
            dl.VideoSet(url, root=root)


QUERIES = [
    "SECRET",
    "&k=SECRET",
    "a[0]=SECRET",
    "a:b/SECRET",
    "k='SECRET'",
    "k=1 SECRET",
    "=SECRET",
]


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_is_hidden_whatever_its_form(web, query):
    url = f"{web.url}/e f.mp4?{query}"
    for videos, settings in [
        ([url], {}),
        ([(url, 1, 2)], {}),
        ([f"a.mp4?{query}"], {"root": web.url}),
        (f"simplecache::{url}", {}),
        ([f"file:///gone/a.mp4?{query}"], {}),
    ]:
        with pytest.raises(dl.LifecycleError) as caught:
            dl.VideoSet(videos, storage_options={}, **settings)
        assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    "text", ['"http://a/why?.mp4" is', '"http://a/b?2" is', '"/a/why?not.mp4"', "Is it a.mp4? No."]
)
def test_other_question_marks_are_shown(text):
    assert str(dl.VideoError(text)) == text
