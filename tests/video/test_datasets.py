"""A user's own `Dataset`, and workers."""

import logging
import multiprocessing
import os
import random
import signal
import subprocess
import time
from collections import UserDict, defaultdict, deque, namedtuple
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, default_collate, get_worker_info

import dali_lifecycle as dl
from dali_lifecycle._core.containers import map_leaves

from .. import clips
from ..support import resources, script, settles_to

Pair = namedtuple("Pair", ["video", "label"])
workers = pytest.mark.parametrize("workers", [0, 2])


def plain(batch):
    return map_leaves(lambda v: (v.dtype, v.tolist()) if torch.is_tensor(v) else v, batch)


class Samples(Dataset):
    def __init__(self, make, length=10):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, number):
        return self.make(number)


def draws():
    return torch.tensor([random.random(), np.random.random(), torch.rand(()).item()])


def load(manager, dataset, name="data", **settings):
    return manager.add(name, dl.DatasetSource(dataset, **{"batch_size": 2, **settings}))


def drawn_clip(videos, number):
    video = dl.open_video(videos[number % len(videos)])
    first = random.randrange(video.frames - 1)
    clip = dl.Clip(video, [first, first + 1], size=(24, 32), hflip=np.random.random() < 0.5)
    return {"video": clip, "number": number, "draws": draws()}


@pytest.mark.parametrize("as_dataset", [True, False])
def test_any_number_of_workers_gives_the_same_batches_and_resumes(manager, videos, as_dataset):
    def add(name, workers):
        settings = {"batch_size": 4, "shuffle": True, "num_workers": workers}
        if as_dataset:
            source = dl.DatasetSource(Samples(lambda n: drawn_clip(videos, n)), **settings)
        else:
            sample = lambda n, rng: {**drawn_clip(videos, n), "own": rng.random()}  # noqa: E731
            source = dl.ClipSource(range(10), sample, **settings)
        return manager.add(name, source, seed=3)

    alone = add("alone", 0)
    batches = [*alone, *alone]
    assert len(set(torch.cat([batch["draws"] for batch in batches]).flatten().tolist())) == 60
    first = add("first", 3)
    first.peek_sample()
    found = [*first, next(iter(first))]
    second = add("second", 1)
    second.load_state_dict(first.state_dict())
    assert plain([*found, *second]) == plain(batches)


@workers
def test_the_models_draws_are_left_alone(manager, workers):
    def run(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        noise = lambda: [*draws().tolist(), torch.rand((), device=device).item()]  # noqa: E731
        return [noise() for _ in between()]

    def steps():
        yield from (loader.estimate(), loader.peek_sample(), loader.build())
        yield from loader

    def sample(number):
        torch.manual_seed(number)  # This seeds the GPUs' generators too.
        return draws()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = load(manager, Samples(sample), num_workers=workers)
    assert run(steps) == run(lambda: range(8))


@pytest.mark.gpu
def test_draws_on_the_gpu_are_seeded_too(manager):
    dataset = Samples(lambda _: torch.rand((), device="cuda").item())
    first, second = (
        torch.cat(list(manager.add(name, dl.DatasetSource(dataset, batch_size=2), seed=1))).tolist()
        for name in "ab"
    )
    assert first == second and len(set(first)) == 10


@workers
@pytest.mark.parametrize(
    "shape", [lambda v, n: v, lambda v, n: (v, n, f"text {n}"), Pair, lambda v, n: [{"v": v}, n]]
)
def test_a_sample_may_be_a_tuple_or_one_value(manager, videos, shape, workers):
    clip = lambda n: dl.Clip(dl.open_video(videos[n]), [n, 5], size=(8, 8))  # noqa: E731
    dicts = load(manager, Samples(lambda n: {"video": clip(n)}, 2), "dicts").run()
    samples = [shape(dicts["video"][n], n) for n in range(2)]
    dataset = Samples(lambda n: shape(clip(n), n), 2)
    loader = load(manager, dataset, num_workers=workers)
    assert len(loader.peek_sample()) == len(samples[0])
    batch, expected = loader.run(), default_collate(samples)
    assert type(batch) is type(expected) and plain(batch) == plain(expected)
    listed = load(manager, dataset, "listed", num_workers=workers, collate=list)
    assert plain(listed.run()) == plain(samples)


@pytest.mark.parametrize("collate", [None, default_collate])
def test_tensors_of_any_size_come_whole_and_outlive_their_workers(manager, collate):
    def sample(n):
        large = torch.arange(n, n + 30_001).view(1, -1).T
        odd = {"half": large.bfloat16(), "flag": torch.tensor(True), "none": torch.empty(0, 3)}
        return {"large": large, "array": np.full(70_001, n, np.uint8), **odd}

    list(load(manager, [1, 2], "warm", num_workers=1))
    manager.teardown()
    torch.ones(10**6).sum()  # torch keeps the threads that this starts.
    before = resources()
    batches = list(load(manager, Samples(sample, 4), num_workers=2, collate=collate))
    manager.teardown()
    assert settles_to(before) and not multiprocessing.active_children()
    for key, expected in default_collate([sample(2), sample(3)]).items():
        found = batches[1][key].cpu()
        assert found.dtype == expected.dtype and torch.equal(found.clone(), expected)
    assert batches[1]["large"].add_(1)[0, 0] == 3


def test_workers_know_who_they_are(manager):
    def sample(number):
        info = get_worker_info()
        return info.id, info.num_workers, info.dataset is dataset

    dataset = Samples(sample, 6)
    found = [[int(part[0]) for part in batch] for batch in load(manager, dataset, num_workers=2)]
    assert found == [[0, 2, 1], [1, 2, 1], [0, 2, 1]]


@workers
@pytest.mark.parametrize("budget", [None, "4GiB"])
@pytest.mark.parametrize("in_hook", [False, True])
def test_any_change_between_epochs_takes_effect(workers, budget, in_hook):
    class Change(dl.Callback):
        def on_epoch_start(self, loader):
            values[:] = loader.epoch

    values, hooks = np.full(6, -1), [Change()] * in_hook
    with dl.PipelineManager(memory_budget=budget, callbacks=hooks) as manager:
        loader = load(manager, Samples(lambda n: values[n], 6), num_workers=workers)
        loader.build()
        for epoch in range(3):
            loader.peek_sample()
            if not in_hook:
                values[:] = epoch
            assert torch.cat(list(loader)).tolist() == [epoch] * 6


@workers
@pytest.mark.parametrize("length", [3, 5])
def test_a_change_of_length_is_refused(manager, workers, length):
    dataset = Samples(int, 4)
    loader = load(manager, dataset, num_workers=workers)
    list(loader)
    dataset.length = length
    with pytest.raises(dl.ConfigurationError, match=f"has {length} samples, and had 4"):
        list(loader)


@workers
def test_views_sound_and_read_tensors_share_a_sample(manager, videos, workers):
    def sample(number, then=lambda wanted: wanted):
        video = dl.open_video(Path(videos[number]).read_bytes())
        views = [dl.Clip(video, [number, 6], size=8, hflip=flip) for flip in (False, True)]
        more = {"sound": then(dl.Audio(video, 0, 0.01)), "read": views[0].read()}
        return list(map(then, views)), more, videos[number]

    expected = default_collate([sample(number, lambda wanted: wanted.read()) for number in (0, 1)])
    loader = load(manager, Samples(sample, 2), num_workers=workers)
    peeked = loader.peek_sample()
    assert plain(peeked) == plain(list(sample(0, lambda wanted: wanted.read())))
    assert plain(loader.run()) == plain(expected)


class Pickled:
    def __init__(self, reduce):
        self.__reduce_ex__ = lambda protocol: reduce()


@pytest.mark.parametrize("odd", [lambda: 1, Pickled(lambda: 1 / 0), Pickled(lambda: (int, ("a",)))])
def test_what_a_worker_cannot_send_is_named(manager, odd):
    dataset = Samples(lambda n: {"value": odd if n == 3 else n})
    with pytest.raises(dl.ConfigurationError, match=r"cannot send .* items \[2, 3\]"):
        list(load(manager, dataset, num_workers=1, collate=list))


def test_ctrl_c_leaves_no_worker_and_loses_no_batch(manager, tmp_path, ctrl_c):
    def sample(number):
        if number == 2 and hangs.exists():
            while not waiting.exists():
                time.sleep(0.01)
            time.sleep(0.1)
            for process in (os.getpid(), os.getppid()):  # As a terminal does.
                os.kill(process, signal.SIGINT)
            time.sleep(600)
        return number

    hangs, waiting = tmp_path / "hangs", tmp_path / "waiting"
    loader = load(manager, Samples(sample, 4), num_workers=2)
    loader.estimate()
    hangs.touch()
    batches = iter(loader)
    first = next(batches)
    with pytest.raises(KeyboardInterrupt):
        waiting.touch()
        next(batches)
    assert not multiprocessing.active_children()
    hangs.unlink()
    assert torch.cat([first, *batches]).tolist() == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("end", "status"), [("os.kill(os.getpid(), 9)", -9), ("1 / 0", 1)])
def test_workers_end_with_the_script(end, status):
    """The workers share the script's output, so `script` returns only once they have ended."""
    code = f"""
        import multiprocessing, os, dali_lifecycle as dl

        source = dl.DatasetSource(range(100), batch_size=2, num_workers=2)
        manager = dl.PipelineManager()
        manager.add("data", source).run()
        print(len(multiprocessing.active_children()), flush=True)
        {end}
    """
    assert script(code, status=status).stdout == "2\n"


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: {}["label"], "Samples.__getitem__ raised KeyError for item 5"),
        (lambda: throw(Odd("not", "picklable")), "raised Odd for item 5: not picklable"),
        (lambda: os._exit(3), r"died \(exit code 3\) .* item 5"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"died \(Killed\) .* item 5"),
        (lambda: time.sleep(600), "hung for 1 s .* item 5"),
    ],
)
def test_a_workers_fault_names_the_item_and_loses_no_batch(manager, tmp_path, fault, message):
    mended = tmp_path / "mended"
    dataset = Samples(lambda n: fault() if n == 5 and not mended.exists() else n)
    timeout = 1 if "hung" in message else 60
    batches = iter(load(manager, dataset, num_workers=2, timeout=timeout))
    found = [next(batches), next(batches)]
    with pytest.raises(dl.PipelineError, match=message) as caught:
        next(batches)
    assert isinstance(caught.value.__cause__, KeyError) == ("KeyError" in message)
    assert not multiprocessing.active_children()
    mended.touch()
    assert torch.cat([*found, *batches]).tolist() == list(range(10))


@workers
@pytest.mark.parametrize("batch_size", [1, 3])
def test_skip_bad_covers_a_video_that_does_not_open(manager, videos, caplog, workers, batch_size):
    paths = [videos[0], f"{videos[0]}.gone.mp4", videos[1]]
    dataset = Samples(lambda n: drawn_clip(paths, n), 3)
    settings = {"num_workers": workers, "batch_size": batch_size}
    with caplog.at_level(logging.WARNING):
        batches = list(load(manager, dataset, skip_bad=True, **settings))
    assert torch.cat([batch["valid"] for batch in batches]).tolist() == [True, False, True]
    assert [bool(clip.any()) for batch in batches for clip in batch["video"]] == [True, False, True]
    assert "gone.mp4" in caplog.text
    with pytest.raises(dl.PipelineError, match=r"VideoError for item 1: .*gone.mp4"):
        list(load(manager, dataset, "strict", **settings))
    with pytest.raises(dl.VideoError, match=r"gone.mp4.* 2 in a row"):
        load(manager, Subset(dataset, [1, 1]), "all bad", skip_bad=True, **settings).run()
    with pytest.raises(dl.ConfigurationError, match=r"must return a dict .* for skip_bad"):
        load(manager, [(1, 2)], "tuples", skip_bad=True, **settings).run()


def test_buckets_and_weights_go_by_the_items_number(manager):
    dataset = ConcatDataset([Samples(lambda n: torch.zeros(1)), Samples(lambda n: torch.ones(3))])
    settings = {"bucket": lambda n: n >= 10, "batch_size": {False: 5, True: 2}, "num_workers": 2}
    shapes = sorted(tuple(batch.shape) for batch in load(manager, dataset, **settings))
    assert shapes == [(2, 3)] * 5 + [(5, 1)] * 2
    weighted = load(manager, dataset, "weighted", weights=[0] * 10 + [1] * 10)
    assert torch.cat(list(weighted)).sum() == 60


def test_a_state_does_not_fit_another_subset(manager):
    loader = load(manager, Subset(Samples(int), [0, 1, 2, 3]))
    loader.run()
    with pytest.raises(dl.StateError, match="list order"):
        load(manager, Subset(Samples(int), [4, 5, 6, 7]), "b").load_state_dict(loader.state_dict())


class Listed(Samples):
    def __init__(self, rows):
        super().__init__(int, len(rows))
        self.rows, self.cache = rows, [None] * len(rows)
        self.table = type("Unsized", (), {"schema": None})()

    def __getitem__(self, number):
        self.cache[number] = f"text {number}"
        return number


@pytest.mark.parametrize(
    "dataset",
    [
        Listed,
        lambda paths: Listed(np.array(paths)),
        lambda paths: Listed([{"caption": "and/or", "file": Path(path)} for path in paths]),
        lambda paths: Listed(pytest.importorskip("pandas").DataFrame({"file": paths})),
        lambda paths: type("InClass", (Samples,), {"paths": paths})(int, len(paths)),
        lambda paths: Subset(ConcatDataset([Samples(int), Listed(paths)]), range(6, 14)),
    ],
)
def test_a_state_fits_a_moved_data_set_but_not_a_reordered_one(manager, dataset):
    def add(name, root, folders):
        paths = [f"/{root}/{folder}/0.mp4" for folder in folders]
        return manager.add(name, dl.DatasetSource(dataset(paths), batch_size=2), seed=1)

    first = add("first", "disk", "abcd")
    first.run()
    state = first.state_dict()
    moved = add("moved", "scratch/job7", "abcd")
    moved.load_state_dict(state)
    assert plain(moved.run()) == plain(first.run())
    with pytest.raises(dl.StateError, match="list order"):
        add("reordered", "disk", "cbad").load_state_dict(state)


@workers
def test_a_stand_in_comes_from_the_same_bucket(manager, videos, workers):
    def sample(n):
        return {"video": dl.Clip(dl.open_video(videos[0] if n else "gone"), [0], size=8 + n % 2)}

    settings = {"bucket": lambda n: n % 2, "skip_bad": True, "num_workers": workers}
    batches = load(manager, Samples(sample, 4), batch_size=1, **settings)
    found = sorted((batch["video"].shape[-1], batch["valid"].item()) for batch in batches)
    assert found == [(8, False), (8, True), (9, True), (9, True)]


def test_a_folder_that_is_missing_from_shuffled_data_is_no_outage(manager, tmp_path):
    dataset = Samples(lambda n: {"n": n} if n >= 40 else dl.open_video(tmp_path / "gone"), 128)
    loader = load(manager, dataset, batch_size=1, shuffle=True, skip_bad=True)
    assert sorted(batch["n"].item() for batch in loader if batch["valid"]) == list(range(40, 128))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_clip_keeps_the_numbers_that_it_was_given(videos, kind):
    video, frames, box = dl.open_video(videos[0]), kind([0, 1]), kind([0, 0, 8, 8])
    clip = dl.Clip(video, frames, box=box)
    expected = clip.read()
    frames[0] = box[2] = 5
    assert torch.equal(clip.read(), expected)


@workers
def test_containers_inside_a_sample_are_collated_like_torchs(manager, videos, workers):
    def sample(n):
        history = deque([dl.Clip(dl.open_video(videos[0]), [n], size=8)] * 3)
        return defaultdict(lambda: 0, history=history, tokens=UserDict(ids=torch.ones(5)))

    batch = load(manager, Samples(sample), num_workers=workers).run()
    assert [clips.shape for clips in batch["history"]] == [(2, 1, 3, 8, 8)] * 3
    assert type(batch["tokens"]) is UserDict and batch["tokens"]["ids"].shape == (2, 5)


@pytest.mark.parametrize("hide", [lambda clip: SimpleNamespace(views=[clip]), lambda c: deque([c])])
def test_a_clip_in_an_object_does_not_reach_collate_undecoded(manager, videos, hide):
    dataset = Samples(lambda n: hide(dl.Clip(dl.open_video(videos[0]), [0])))
    with pytest.raises(dl.ConfigurationError, match="not in an object"):
        load(manager, dataset, collate=list).run()


def test_a_sparse_tensor_reaches_collate(manager):
    batch = load(manager, Samples(lambda n: torch.eye(2).to_sparse()), collate=list).run()
    assert torch.equal(batch[1].to_dense().cpu(), torch.eye(2))


@pytest.mark.parametrize("value", [torch.ones, lambda n: [1] * 500 * n, lambda n: Path("a")])
def test_the_key_that_cannot_be_collated_is_named(manager, value):
    dataset = Samples(lambda n: {"label": n, "text": {"ids": value(n)}})
    with pytest.raises(dl.ConfigurationError, match=r"'text', .* 'ids', .* collate=") as caught:
        load(manager, dataset).run()
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize("wish", [{"dtype": torch.float32}, {"layout": "CTHW"}])
def test_settings_for_clips_warn_where_there_are_none(manager, videos, wish):
    dataset = Samples(lambda n: dl.Clip(dl.open_video(videos[0]), [0], size=8).read(), 2)
    with pytest.warns(dl.LifecycleWarning, match="apply to Clips"):
        load(manager, dataset, **wish).run()


@pytest.mark.filterwarnings("ignore:.*two different answers")
def test_a_worker_may_start_processes_and_they_end_with_it(manager):
    def sample(number):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        return child.pid, subprocess.Popen(["sleep", "60"]).pid

    def is_running(pid):
        with suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        return False

    pids = torch.cat(load(manager, Samples(sample, 2), num_workers=1).run()).tolist()
    assert all(map(is_running, pids))
    manager.teardown()
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@workers
def test_the_loops_autocast_does_not_reach_a_sample(manager, workers):
    with torch.autocast("cpu"):
        loader = load(manager, Samples(lambda n: torch.eye(2) @ torch.eye(2)), num_workers=workers)
        assert loader.run().dtype == torch.float32


def test_slow_samples_are_tried_less_and_in_no_mode_of_the_loop(manager):
    calls = []

    def sample(number):
        calls.append(number), time.sleep(0.05)
        return torch.zeros(1)

    loader = load(manager, Samples(sample, 1000))
    loader.estimate()
    assert len(calls) < 16
    with torch.inference_mode():
        assert (
            not load(manager, Samples(lambda n: torch.is_inference_mode_enabled()), "b").run().any()
        )


def test_a_kind_of_video_that_the_trial_missed_gets_decoders(nvdec, tmp_path):
    small, large = (clips.write(tmp_path / f"{n}.mp4", frames=2, size=(n, n)) for n in (64, 256))
    paths = [small]
    dataset = Samples(lambda n: (dl.Clip(dl.open_video(paths[-1]), [0], size=(8, 8)), n), 192)
    with dl.PipelineManager() as manager:
        loader = load(manager, dataset, batch_size=16, decoders=1, cpu_threads=0)
        loader.estimate()
        paths.append(large)
        assert torch.cat([numbers for _, numbers in loader]).tolist() == list(range(192))
    assert nvdec.made


@pytest.mark.parametrize(
    ("dataset", "settings", "message"),
    [
        ([], {}, "at least one"),
        (Samples, {}, "map-style"),
        (torch.utils.data.ChainDataset([]), {}, "map-style"),
        (torch.utils.data.DataLoader([1]), {}, "map-style"),
        ([1], {"num_workers": -1}, "num_workers"),
        ([1], {"timeout": 0}, "timeout=0"),
        ([1], {"collate_fn": list}, "takes no collate_fn=. Pass it as collate="),
        ([1], {"epoch_size": 5}, "takes no epoch_size=. Pass it to manager.add"),
    ],
)
def test_wrong_arguments_are_refused(dataset, settings, message):
    with pytest.raises(dl.ConfigurationError, match=message):
        dl.DatasetSource(dataset, batch_size=1, **settings)


def test_large_tensors_count_against_the_look_ahead(manager, monkeypatch):
    monkeypatch.setattr("dali_lifecycle.video.decoding.config.AHEAD_BYTES", 2**22)
    monkeypatch.setattr("dali_lifecycle.video.engine.source._room_ahead", lambda device: 2**23)
    made = set()
    loader = load(manager, Samples(lambda n: made.add(n) or torch.zeros(2**18), 400))
    for step, _ in zip(range(1, 61), loader, strict=False):
        if step == 1:
            made.clear()  # The trials took samples from all over the data set.
        assert max(made, default=0) < 2 * (step + 5)


def test_an_estimate_counts_tensors_and_sound(manager, videos):
    video = dl.open_video(videos[0])
    parts = torch.zeros(160_000), np.zeros(80_000), dl.Audio(video, 0, 10)
    for number, part in enumerate(parts):
        found = load(manager, Samples(lambda _, part=part: part), str(number)).estimate()
        assert found.parts["prefetched frames"] >= 2 * 640_000


@pytest.fixture
def handle():
    """Call it as `signal.signal`. The handlers are put back after the test."""
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


@workers
def test_a_program_that_a_sample_runs_keeps_its_status_and_signals(manager, workers, handle):
    handle(signal.SIGCHLD, lambda *_: None)  # As any DataLoader with workers leaves it.
    commands = ["exit 3", "kill -INT $$"]
    dataset = Samples(lambda n: subprocess.run(["sh", "-c", commands[n]]).returncode, 2)
    handle(signal.SIGINT, signal.default_int_handler)
    assert load(manager, dataset, num_workers=workers).run().tolist() == [3, -signal.SIGINT]


@workers
def test_a_sample_can_time_itself_out(manager, workers, handle):
    def give_up(*_):
        raise TimeoutError

    def is_stopped(number):
        with suppress(TimeoutError):
            signal.raise_signal(signal.SIGALRM)
            return False
        return True

    handle(signal.SIGALRM, give_up)
    assert load(manager, Samples(is_stopped, 2), num_workers=workers).run().tolist() == [True] * 2
