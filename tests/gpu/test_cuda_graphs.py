"""Graphs are captured while loaders prefetch. A fault aborts, so each test is a process."""

import pytest

from ..support import script

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

CODE = """
    import sys
    import torch
    import dali_lifecycle as dl
    from dali_lifecycle.plugin.pytorch import DALIGenericIterator
    from tests.gpu.test_factories import augmented

    how, files = sys.argv[1], sys.argv[2:] * 4
    manager = dl.PipelineManager()
    factory = manager.add("factory", lambda: augmented(files))
    video = manager.add("video", dl.VideoSource(files, frames=12, batch_size=4, shuffle=True))
    plugin = DALIGenericIterator(augmented(files), list("abcd"), manager=manager)
    sources = {
        "factory": lambda: factory.run()[0],
        "plugin": lambda: next(plugin)[0]["a"],
        "video": lambda: video.run()["video"],
    }

    def model(values):
        return (values / 255).sin() * 2

    def by_hand(values):
        static, graph = values.clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = model(static)
        graph.replay()
        return result.clone()

    compiled = torch.compile(model, mode="reduce-overhead", dynamic=True)
    step = by_hand if how == "by hand" else compiled
    size = 10_000
    for name, fetch in sources.items():
        # A new size makes torch.compile warm up, capture and replay, one call each.
        for size in range(size + 16, size + 80, 16):
            for _ in range(3):
                values = fetch().flatten()[:size].float()
                expected = model(values)
                torch.compiler.cudagraph_mark_step_begin()
                torch.testing.assert_close(step(values), expected, atol=1e-4, rtol=1e-4)
        print(name, len(manager.live))
    if how == "compiled":
        from torch._inductor.cudagraph_trees import get_manager

        assert sum(map(len, get_manager(0).roots.values())) >= 3, "too few graphs were captured"
"""


@pytest.mark.parametrize("how", ["compiled", "by hand"])
def test_capturing_beside_live_loaders(videos, how):
    assert script(CODE, how, *videos).stdout.splitlines() == ["factory 1", "plugin 1", "video 1"]
