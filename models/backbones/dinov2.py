"""DINOv2 (Oquab et al., 2024), the default backbone, in plain torch.

Importing transformers takes longer than all the rest of a prediction, and it renames weights
between releases. The weights here keep the names that they have in the published checkpoints.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

#: The entries of a transformers config that shape the network.
SIZES = (
    "hidden_size",
    "image_size",
    "layer_norm_eps",
    "mlp_ratio",
    "num_attention_heads",
    "num_hidden_layers",
    "patch_size",
)
_ASSUMED = {
    "attention_probs_dropout_prob": 0,
    "drop_path_rate": 0,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0,
    "num_channels": 3,
    "qkv_bias": True,
    "use_swiglu_ffn": False,
}


def is_plain_dinov2(config: Mapping[str, Any]) -> bool:
    """Whether :class:`Dinov2` is the whole of what this transformers config describes."""
    return (
        config["model_type"] == "dinov2"
        and all(isinstance(config.get(name), int | float) for name in SIZES)
        and all(config.get(name, value) == value for name, value in _ASSUMED.items())
    )


class Dinov2(nn.Module):
    """Maps normalised pixels to tokens ``[images, 1 + patches, width]``, the class token first."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width, patch = config["hidden_size"], config["patch_size"]
        self.embeddings = _Embeddings(width, patch, config["image_size"] // patch)
        blocks = nn.ModuleList(_Block(config) for _ in range(config["num_hidden_layers"]))
        self.encoder = nn.ModuleDict({"layer": blocks})
        self.layernorm = nn.LayerNorm(width, config["layer_norm_eps"])

    def forward(self, pixels: Tensor) -> Tensor:
        tokens = self.embeddings(pixels)
        for block in self.encoder["layer"].children():
            tokens = block(tokens)
        return self.layernorm(tokens)


class _Embeddings(nn.Module):
    def __init__(self, width: int, patch: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + side**2, width))
        self.patch_embeddings = nn.ModuleDict({"projection": nn.Conv2d(3, width, patch, patch)})

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patch_embeddings["projection"](pixels)
        first, grid = self.position_embeddings.split([1, self.side**2], dim=1)
        grid = grid.unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2)
        patches = patches + functional.interpolate(grid, patches.shape[2:], mode="bicubic")
        first = (self.cls_token + first).expand(pixels.shape[0], -1, -1)
        return torch.cat([first, patches.flatten(2).transpose(1, 2)], dim=1)


class _Block(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width, epsilon = config["hidden_size"], config["layer_norm_eps"]
        hidden = int(width * config["mlp_ratio"])
        self.norm1 = nn.LayerNorm(width, epsilon)
        self.attention = _Attention(width, config["num_attention_heads"])
        self.layer_scale1 = nn.ParameterDict({"lambda1": torch.ones(width)})
        self.norm2 = nn.LayerNorm(width, epsilon)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)})
        self.layer_scale2 = nn.ParameterDict({"lambda1": torch.ones(width)})

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.addcmul(self.attention(self.norm1(tokens)), self.layer_scale1["lambda1"])
        hidden = functional.gelu(self.mlp["fc1"](self.norm2(tokens)))
        return tokens.addcmul(self.mlp["fc2"](hidden), self.layer_scale2["lambda1"])


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention = nn.ModuleDict(
            {name: nn.Linear(width, width) for name in ("query", "key", "value")}
        )
        self.output = nn.ModuleDict({"dense": nn.Linear(width, width)})

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = (
            layer(tokens).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for layer in self.attention.values()
        )
        if query.requires_grad and query.is_cpu:  # There the fused kernel's gradient is far slower.
            mixed = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value)
        return self.output["dense"](mixed.transpose(1, 2).flatten(2))
