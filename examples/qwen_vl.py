"""Fine-tuning Qwen2-VL on videos at their own sizes, past a damaged file.

python examples/qwen_vl.py [TABLE [OUTPUT]]

TABLE has the columns `path` and `caption`. Run it again with the same OUTPUT, and it goes on from
the last checkpoint. The model is tiny and its weights are random. For the real one, use
`from_pretrained`, and its tokenizer's ids in place of `encode` and the four special tokens.
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from common import captioned_videos, scratch
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from dali_lifecycle import Clip, ClipSource, PipelineManager, VideoSet
from dali_lifecycle.transformers import LifecycleTrainer

PATCH, MERGE, PATCH_FRAMES = 14, 2, 2
"""A patch is 14 x 14 pixels of 2 frames, and 2 x 2 patches make a token."""
FPS, MOST_FRAMES, MOST_PIXELS = 2, 16, 448 * 448
MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
END, VISION_START, VISION_END, VIDEO = range(256, 260)
IGNORED = -100


def encode(text):
    return list(text.encode())


def sample(video, rng):
    """The whole video at 2 frames a second, as near to its own size as whole tokens allow."""
    side, scale = PATCH * MERGE, min(1, math.sqrt(MOST_PIXELS / (video.height * video.width)))
    size = [max(1, round(length * scale / side)) * side for length in (video.height, video.width)]
    count = min(MOST_FRAMES, PATCH_FRAMES * math.ceil(video.seconds * FPS / PATCH_FRAMES))
    frames = ((np.arange(count) + rng.random()) * video.frames / count).astype(int)
    tokens = count // PATCH_FRAMES * math.prod(size) // side**2
    prompt = [VISION_START, *[VIDEO] * tokens, VISION_END, *encode("Describe the video. ")]
    answer = [*encode(video.columns["caption"]), END]
    return {
        "video": Clip(video, frames, size=size),
        "input_ids": torch.tensor(prompt + answer),
        "labels": torch.tensor([IGNORED] * len(prompt) + answer),
    }


def patches(clip):
    """A row for each patch, with the patches of one token side by side."""
    frames, channels, height, width = clip.shape
    side = PATCH * MERGE
    time, rows, columns = frames // PATCH_FRAMES, height // side, width // side
    cut = clip.view(time, PATCH_FRAMES, channels, rows, MERGE, PATCH, columns, MERGE, PATCH)
    return cut.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, channels * PATCH_FRAMES * PATCH**2)


def collate(samples):
    """Pack the videos and pad the text. LifecycleTrainer keeps damaged videos out of the loss."""

    def padded(rows, value):
        return pad_sequence(rows, batch_first=True, padding_value=value)

    clips, ids = [each["video"] for each in samples], [each["input_ids"] for each in samples]
    shapes = torch.tensor([(len(clip), *clip.shape[2:]) for clip in clips])
    return {
        "pixel_values_videos": torch.cat([patches(clip) for clip in clips]),
        "video_grid_thw": shapes // torch.tensor([PATCH_FRAMES, PATCH, PATCH]),
        "input_ids": padded(ids, END),
        "attention_mask": padded([torch.ones_like(row) for row in ids], 0),
        "mm_token_type_ids": padded([2 * (row == VIDEO) for row in ids], 0),  # 2 means video.
        "labels": padded([each["labels"] for each in samples], IGNORED),
    }


def tiny_model():
    torch.manual_seed(0)
    text = {"vocab_size": 260, "bos_token_id": END, "eos_token_id": END, "hidden_size": 32}
    text |= {"intermediate_size": 64, "num_hidden_layers": 1, "attention_dropout": 0.1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    config = Qwen2VLConfig(
        text_config=text,
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
        video_token_id=VIDEO,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
    )
    return Qwen2VLForConditionalGeneration(config)


table = sys.argv[1] if len(sys.argv) > 1 else captioned_videos(scratch.name, damaged=True)
output = Path(sys.argv[2] if len(sys.argv) > 2 else scratch.name)
output.mkdir(parents=True, exist_ok=True)

# The VideoSet leaves out files that cannot be opened, and the source those that fail to decode.
videos = VideoSet(table, columns={"path": "path", "caption": "caption"}, skip_bad=True)
source = ClipSource(
    videos, sample, batch_size=2, shuffle=True, collate=collate, skip_bad=True,
    dtype=torch.float32, mean=MEAN, std=STD,
)  # fmt: skip

with PipelineManager(seed=0) as manager:
    trainer = LifecycleTrainer(
        model=tiny_model(),
        args=TrainingArguments(output, num_train_epochs=2, learning_rate=3e-3, save_steps=4),
        train_dataset=manager.add("train", source),
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output))
    print(*manager.reports, sep="\n")
