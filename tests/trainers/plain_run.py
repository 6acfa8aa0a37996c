"""A plain loop that saves after every step and every epoch, and may kill itself.

python -m tests.trainers.plain_run FOLDER SAVES_UNTIL_KILLED VIDEOS...
"""

import os
import signal
import sys
from pathlib import Path

import torch

from .runs import Model, new_manager

file, saves_left = Path(sys.argv[1], "last.pt"), int(sys.argv[2])
manager = new_manager(sys.argv[3:])
model = Model().to("cuda" if torch.cuda.is_available() else "cpu")
optimiser = model.optimiser()
parts = {"model": model, "optimiser": optimiser, "data": manager}
if file.exists():
    for name, state in torch.load(file, weights_only=True).items():
        parts[name].load_state_dict(state)


def save():
    global saves_left
    torch.save({name: part.state_dict() for name, part in parts.items()}, file)
    saves_left -= 1
    if not saves_left:
        os.kill(os.getpid(), signal.SIGKILL)


for epoch in range(manager["train"].epoch, 3):
    manager["train"].set_epoch(epoch)
    for batch in manager["train"]:
        optimiser.zero_grad()
        model(batch["video"], batch["label"])["loss"].backward()
        optimiser.step()
        print(model.trained[-1], flush=True)
        save()
    list(manager["val"])
    save()
