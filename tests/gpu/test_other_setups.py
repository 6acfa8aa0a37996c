"""Another allocator, and another card. Each lasts for a process, so each test is one."""

import pytest

from ..support import script

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("cpu_threads", [0, 4])
def test_cuda_malloc_async_hands_out_no_batch_that_the_model_still_reads(videos, cpu_threads):
    code = """
        import sys
        import torch
        import dali_lifecycle as dl
        from tests.clips import ids

        threads, files = int(sys.argv[1]), sys.argv[2:] * 2
        source = dl.VideoSource(files, frames=4, batch_size=2, decoders=2, cpu_threads=threads)
        copies = []
        with dl.PipelineManager() as manager:
            for batch in manager.add("data", source):
                torch.cuda._sleep(100_000_000)
                copies.append({"video": batch["video"].clone()})
        print(torch.cuda.get_allocator_backend(), *(n for copy in copies for n in ids(copy)))
    """
    backend = "backend:cudaMallocAsync"
    result = script(code, cpu_threads, *videos, PYTORCH_CUDA_ALLOC_CONF=backend)
    assert result.stdout.split() == ["cudaMallocAsync", *map(str, range(26)), *map(str, range(26))]


def test_a_card_that_nvrtc_does_not_know_is_compared_and_then_trusted(videos, tmp_path):
    code = """
        import sys
        import torch
        import dali_lifecycle as dl
        from dali_lifecycle.video.decoding.capabilities import query_card
        from tests.support import plain

        torch.cuda.init()
        major = torch.cuda.get_device_capability()[0]
        torch.cuda.get_device_capability = lambda device=None: (major, 4)  # There is no such card.

        def epoch(device):
            source = dl.VideoSource(sys.argv[1:], frames=4, batch_size=2, decoders=2, cpu_threads=0)
            with dl.PipelineManager(device) as manager:
                with manager.session(manager.add("data", source).name) as loader:
                    batches = plain(list(loader))
            return batches, sorted(s for s in manager.reports[-1].busy_seconds if "decoding" in s)

        right = epoch("cpu")[0]
        for _ in range(2):
            batches, stages = epoch("cuda")
            print(batches == right, stages)
        print(query_card(torch.device("cuda", 0), []).exact)
    """
    assert script(code, *videos, XDG_CACHE_HOME=str(tmp_path)).stdout.splitlines() == [
        "True ['CPU decoding', 'GPU decoding']",
        "True ['GPU decoding']",
        "{('h264', 8): True}",
    ]
