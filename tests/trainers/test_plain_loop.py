import json
import signal

import pytest
import torch

from ..support import plain, python
from .runs import assert_exact_epochs


@pytest.mark.slow
def test_a_run_killed_three_times_is_the_run_never_stopped(videos, tmp_path_factory):
    def run(*kills):
        folder, lines = tmp_path_factory.mktemp("run"), []
        for saves in (*kills, -1):
            status = -signal.SIGKILL if saves > 0 else 0
            result = python("-m", "tests.trainers.plain_run", folder, saves, *videos, status=status)
            lines += map(json.loads, result.stdout.splitlines())
        return lines, plain(dict(torch.load(folder / "last.pt")["model"]))

    whole = run()
    assert_exact_epochs(whole[0], 3)
    # In mid-epoch, on that epoch's last batch, and at the next epoch's end.
    assert run(2, 2, 6) == whole
