import numpy as np
import pytest
import torch


@pytest.fixture(scope="session")
def data(videos, tmp_path_factory):
    """What `fragile.add` reads: the videos, and 26 .npy files that hold their numbers."""
    folder = tmp_path_factory.mktemp("numbers")
    for number in range(26):
        np.save(folder / f"{number}.npy", np.full(1, number, np.int32))
    return {"videos": videos, "arrays": folder}


@pytest.fixture(autouse=True)
def one_thread():
    """The models are tiny, so more threads would only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
