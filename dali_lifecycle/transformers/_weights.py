"""Loading the weights that Trainer leaves behind in its own checkpoints.

Models such as Qwen2-VL are saved under the names that their first release had. `from_pretrained`
translates those back. Trainer does not: it logs the names, and goes on with untrained weights.
"""

from typing import Any

import torch


def load_renamed_weights(model: Any, checkpoint: str, result: Any) -> Any:
    """Load what the `result` of `load_state_dict` lists as missing, and return what still is."""
    stock = type(model).__module__.startswith("transformers.")
    if not (stock and result.missing_keys and result.unexpected_keys):
        return result
    with torch.random.fork_rng(devices=[]):
        saved, report = type(model).from_pretrained(
            checkpoint, dtype="auto", output_loading_info=True
        )
    found = set(result.missing_keys) - set(report["missing_keys"])
    weights = {name: value for name, value in saved.state_dict().items() if name in found}
    model.load_state_dict(weights, strict=False)
    missing = [name for name in result.missing_keys if name not in weights]
    return result._replace(missing_keys=missing, unexpected_keys=list(report["unexpected_keys"]))
