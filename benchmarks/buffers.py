"""What the trainer glue's copy of a model's buffers costs, as a share of a training step.

python benchmarks/buffers.py

The model has 53 batch norms, as ResNet-50 does. Without a GPU, its batch is smaller.
"""

import time
from functools import partial

import torch
from harness import MIB, main
from torch import nn

from dali_lifecycle._trainers.buffers import CHECK_EVERY, BufferCopier

ON_GPU = torch.cuda.device_count() > 0  # This does not start CUDA, which a fork would not survive.


def milliseconds(call, times):
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    started = time.perf_counter()
    for _ in range(times):
        call()
    wait()
    return (time.perf_counter() - started) / times * 1000


def measure(frozen_mib=0, changing_mib=0):
    torch.set_num_threads(1)
    device = "cuda" if ON_GPU else "cpu"
    blocks = [(nn.Conv3d(64, 64, 3, padding=1), nn.BatchNorm3d(64), nn.ReLU()) for _ in range(53)]
    model = nn.Sequential(*(nn.Sequential(*block) for block in blocks))
    model.register_buffer("frozen", torch.zeros(frozen_mib * MIB // 4))
    model.register_buffer("queue", torch.zeros(changing_mib * MIB // 4))
    model.to(device)
    batch = torch.rand((8, 64, 16, 56, 56) if ON_GPU else (2, 64, 4, 14, 14), device=device)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        with torch.autocast(device, torch.bfloat16, enabled=ON_GPU):
            model(batch).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        model.queue[:1] += 1

    copier = BufferCopier()
    for _ in range(2):
        copier.copy(model)
        step()
    step_ms = milliseconds(step, 5)
    copy_ms = milliseconds(partial(copier.copy, model), CHECK_EVERY)
    clone_ms = milliseconds(lambda: [buffer.clone() for _, buffer in model.named_buffers()], 10)
    return {
        "step ms": round(step_ms, 1),
        "copy ms": round(copy_ms, 2),
        "percent of a step": round(100 * copy_ms / step_ms, 2),
        "ms to clone each buffer": round(clone_ms, 2),
    }


CASES = {
    "batch norm": measure,
    "200 MiB frozen": partial(measure, frozen_mib=200),
    "32 MiB changing": partial(measure, changing_mib=32),
}

if __name__ == "__main__":
    main(CASES, gpu=ON_GPU)
