"""Making one vector per image of what a network puts out."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

POOLINGS = ("pooler", "token", "mean", "token+mean", "logits")


def pool(output: Any, spec: Mapping[str, Any]) -> Tensor:
    """Pool a tensor, or a transformers output, by the rule in ``spec["pooling"]``.

    ``pooler`` and ``logits`` are those fields of the output. Otherwise a map is averaged, and of
    tokens we take the first, the mean of all, or the first beside the mean of the patches. The
    last is also the rule of a spec that names none.
    """
    pooling = spec.get("pooling", "token+mean")
    if pooling == "pooler":
        return output.pooler_output.flatten(1)
    if pooling == "logits":
        return output.logits
    hidden = output if isinstance(output, Tensor) else output.last_hidden_state
    if hidden.dim() != 3:
        return hidden.mean((2, 3)) if hidden.dim() == 4 else hidden
    patches = hidden[:, 1 + spec.get("registers", 0) :]
    if pooling == "mean" and spec.get("registers") and spec["kind"] != "transformers":
        return patches.mean(1)
    if pooling == "token+mean":
        return torch.cat([hidden[:, 0], patches.mean(1)], dim=-1)
    return hidden[:, 0] if pooling == "token" else hidden.mean(1)


def pool_stage(output: Any) -> Tensor:
    """The mean over positions of an inner stage's tokens, or of its square map."""
    hidden = (output if isinstance(output, Tensor) else output[0]).float()
    if hidden.dim() == 3:
        return hidden.mean(1)
    is_channels_last = hidden.shape[2] != hidden.shape[3]
    return hidden.mean((1, 2) if is_channels_last else (2, 3))
