"""transformers: a small VideoMAE, with loaders in place of data sets.

python examples/with_transformers.py [VIDEOS]
"""

from common import scratch, sources
from transformers import TrainingArguments, VideoMAEConfig, VideoMAEForVideoClassification

from dali_lifecycle import PipelineManager
from dali_lifecycle.transformers import LifecycleTrainer

train_source, val_source = sources(layout="TCHW")
config = VideoMAEConfig(
    image_size=64,
    num_frames=8,
    hidden_size=48,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_labels=len(train_source.classes),
)


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


with PipelineManager(seed=0) as manager:
    trainer = LifecycleTrainer(
        model=VideoMAEForVideoClassification(config),
        args=TrainingArguments(scratch.name, num_train_epochs=2, eval_strategy="epoch"),
        train_dataset=manager.add("train", train_source),
        eval_dataset=manager.add("val", val_source),
        compute_metrics=accuracy,
    )
    trainer.train()
    print(*manager.reports, sep="\n")
