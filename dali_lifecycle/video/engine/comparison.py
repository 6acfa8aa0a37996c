"""Holding a card that nobody has tried to the CPU's pixels.

Until a codec and depth have passed, the CPU decodes again whatever the card has decoded, into the
same place. So the batch has the CPU's pixels, whichever way the comparison ends.
"""

import hashlib

import torch

from .tasks import Task, TaskPlanner


def digest_of(task: Task, planner: TaskPlanner) -> bytes:
    """Of the frames that a task has written. It works on the current stream."""
    digest, written = hashlib.blake2b(), set(task.frames)
    for clip, batch, row, _ in task.request.destinations:
        axis = planner.options.decoded_pixels(clip.format).layout.index("T")
        frames = batch[row].view(torch.uint8).unbind(axis)
        for number, frame in zip(clip.frames, frames, strict=True):
            if number in written:
                digest.update(frame.cpu().numpy().tobytes())
    return digest.digest()


def compare(task: Task, planner: TaskPlanner) -> None:
    """Once the CPU has decoded a task without a fault, judge what the card had made of it."""
    if task.from_card is None or task.kind is None:
        return
    if digest_of(task, planner) == task.from_card:
        planner.card.exact.setdefault(task.kind, True)
        return
    planner.card.exact[task.kind] = False
    name = "{1}-bit {0}".format(*task.kind)
    planner.health.warn_once(
        name, f"The GPU could not decode {name} to the right pixels, so the CPU will decode it all."
    )
