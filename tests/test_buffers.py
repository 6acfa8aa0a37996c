"""Which of a model's buffers are copied at the start of a step."""

import torch

from dali_lifecycle._trainers import buffers
from dali_lifecycle._trainers.buffers import BufferCopier, swap_buffers, unstacked

from .support import plain

SMALL = {"running_mean", "running_var", "num_batches_tracked"}


def new_model():
    model = torch.nn.BatchNorm1d(3)
    for name in ("frozen", "queue", "late"):
        model.register_buffer(name, torch.zeros(buffers.SMALL_BYTES))
    return model


def test_a_large_buffer_is_copied_once_it_is_seen_to_change(monkeypatch):
    monkeypatch.setattr(buffers, "CHECK_EVERY", 3)
    model, copier, large = new_model(), BufferCopier(), []
    for step in range(6):
        copied = set(unstacked(copier.copy(model)))
        assert copied >= SMALL
        large.append(sorted(copied - SMALL))
        model.queue.data += 1
        model.late = model.late + (step > 1)
    every, both = ["frozen", "late", "queue"], ["late", "queue"]
    assert large == [every, ["queue"], ["queue"], every, both, both]


def test_every_step_can_be_undone_for_a_while():
    model, copier = new_model(), BufferCopier()
    for _ in range(3):
        before, copies = plain(model.state_dict()), copier.copy(model)
        model(torch.rand(4, 3))
        model.queue.add_(1)
        after = plain(model.state_dict())
        held = swap_buffers(model, unstacked(copies))
        assert plain(model.state_dict()) == before != after
        swap_buffers(model, held)
        assert plain(model.state_dict()) == after


def test_what_is_past_the_limit_or_sparse_is_left_out(monkeypatch):
    model = new_model()
    model.register_buffer("edges", torch.eye(3).to_sparse())
    monkeypatch.setattr(buffers, "MAX_BYTES", 2 * model.queue.nbytes)
    assert set(unstacked(BufferCopier().copy(model))) == {*SMALL, "frozen", "queue"}
