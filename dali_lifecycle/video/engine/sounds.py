"""The sound of a batch that is under way. It waits in host memory, so it counts in no budget."""

import torch

from ..planning.requests import DecodeRequest
from ..sampling.plans import AudioStack, BatchPlan


class BatchSounds:
    def __init__(self, plan: BatchPlan, batch: int, device: torch.device) -> None:
        self.tensors: dict[AudioStack, torch.Tensor] = {}
        self.rows: dict[DecodeRequest, int] = {}
        """The sample that each request serves."""
        for stack in plan.sounds:
            shape = len(stack.sounds), stack.sounds[0].channels, stack.sounds[0].length
            self.tensors[stack] = torch.empty(
                shape, dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda"
            )
            for row, target in enumerate(self.tensors[stack].numpy()):
                sound = stack.sounds[row]
                if sound.video.info.has_audio is False:
                    target.fill(0)
                else:
                    request = DecodeRequest(sound.video, batch, sound=(sound, target))
                    self.rows[request] = stack.first_row + row

    def silence(self, row: int) -> None:
        for stack, tensor in self.tensors.items():
            if 0 <= row - stack.first_row < len(tensor):
                tensor.numpy()[row - stack.first_row] = 0
