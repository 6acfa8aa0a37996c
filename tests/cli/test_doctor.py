"""`doctor` on installations that this machine does not have."""

from types import SimpleNamespace

import pytest
import torch

from dali_lifecycle.cli import doctor


@pytest.mark.parametrize(
    ("installed", "cuda", "advised"),
    [
        (["nvidia-dali-cuda120", "nvidia_dali_cuda130"], "13.0", "nvidia-dali-cuda130"),
        (["nvidia-dali-cuda120", "nvidia-dali-cuda130"], "12.8", "nvidia-dali-cuda120"),
        (["nvidia-dali-cuda120", "nvidia-dali-cuda130"], None, "nvidia-dali-cuda130"),
        (
            ["nvidia-dali-cuda120", "nvidia-dali-weekly-cuda130"],
            "13.1",
            "nvidia-dali-weekly-cuda130",
        ),
    ],
)
def test_of_two_builds_of_dali_it_names_the_right_one(
    monkeypatch, capsys, installed, cuda, advised
):
    names = [*installed, "nvidia-dali-tf-plugin-cuda120", None]
    found = [SimpleNamespace(metadata={"Name": name}) for name in names]
    monkeypatch.setattr(doctor.metadata, "distributions", lambda: found)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(doctor, "_CHECKS", doctor._CHECKS[:2])
    assert not doctor.run()
    both = " ".join(installed).replace("_", "-")
    assert f"Fix: pip uninstall -y {both} && pip install {advised}\n" in capsys.readouterr().out
