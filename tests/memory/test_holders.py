"""`find_holders` names the variable."""

import sys
from collections import deque
from types import ModuleType

import pytest

import dali_lifecycle as dl


class Plain:
    def __init__(self, value):
        self.value = value

    @property
    def trap(self):
        raise AssertionError("no code of the user's is run")

    __getattr__ = __repr__ = trap


class Slotted:
    __slots__ = ("empty", "value")

    def __init__(self, value):
        self.value = value


def caught(array):
    try:
        raise ValueError
    except ValueError as error:
        return error


def paused(array):
    yield


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda array: array, ""),
        (lambda array: {"clips": [None, (array,)]}, "['clips'][1][0]"),
        (lambda array: deque([Plain(array)]), "[0].value"),
        (Slotted, ".value"),
        (caught, ".__traceback__.tb_frame.f_locals['array']"),
        (paused, ".gi_frame.f_locals['array']"),
        (lambda array: lambda: array, ".__closure__[0].cell_contents"),
    ],
)
def test_the_path_leads_to_the_array(cupy, quick_search, monkeypatch, wrap, path):
    monkeypatch.setattr(sys.modules["__main__"], "kept", wrap(cupy.ndarray(4096)), raising=False)
    assert arrays() == [dl.Holder("kept" + path, "CuPy array", 4096)]


def test_locals_come_largest_first_and_are_not_kept_alive(cupy, quick_search):
    def train():
        small, large = cupy.ndarray(1), cupy.ndarray(2)
        assert small is not large
        return arrays()

    assert [holder.path for holder in train()] == [
        "large (local to train())",
        "small (local to train())",
    ]
    assert dl.release_memory().cupy == 3 and arrays() == []


def test_del_frees_a_local_that_a_search_has_named(cupy, quick_search):
    array = cupy.ndarray(8)
    steps = paused(cupy.ndarray(16))
    assert len(arrays()) == 2
    del array, steps
    assert dl.release_memory().cupy == 24


def test_a_search_leaves_the_scripts_copy_of_its_locals_whole(cupy, quick_search):
    rate = 0.1
    settings = locals()
    dl.find_holders()
    assert settings["rate"] == rate


def test_a_search_of_the_whole_process_finds_a_modules_variable(cupy, monkeypatch):
    library = ModuleType("library")
    library.kept = [cupy.ndarray(8)]
    monkeypatch.setitem(sys.modules, "library", library)
    assert arrays() == [dl.Holder("library.kept[0]", "CuPy array", 8)]


def arrays():
    return [holder for holder in dl.find_holders() if holder.kind == "CuPy array"]
