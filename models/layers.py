"""The layers of the head."""

import torch
from torch import Tensor, nn

#: The name of the Pyro site that carries what is not known of a place.
SITE_OFFSET = "site_effect.offset"


class Dense(nn.Linear):
    """A linear layer whose weights may carry a batch of draws.

    Weights drawn in plates have shape ``[*draws, 1, out, in]``, where the 1 is the data plate's
    dimension. Inputs ``[*, images, in]`` broadcast against them.
    """

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if weight.dim() == 2:
            return nn.functional.linear(input, weight, bias)
        matrices = weight.squeeze(-3)
        offsets = bias.reshape(*matrices.shape[:-2], 1, -1)
        aligned = input[(None,) * (matrices.dim() - input.dim())]  # ONNX wants equal ranks.
        return torch.einsum("...ni,...oi->...no", aligned, matrices) + offsets


class Standardize(nn.Module):
    """A fixed shift and scale of each feature; the identity until :meth:`fit` is called."""

    mean: Tensor
    std: Tensor
    read: Tensor | None
    write: Tensor | None

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))
        self.register_buffer("read", None)
        self.register_buffer("write", None)
        self.register_load_state_dict_pre_hook(_make_room)

    def fit(self, features: Tensor) -> None:
        variance, mean = torch.var_mean(features, dim=0, correction=0)
        self.mean.copy_(mean)
        # The floor keeps a unit that is silent in training from exploding in a new domain.
        self.std.copy_((variance + 0.01 * variance.mean() + 1e-12).sqrt())

    def shrink(self, read: Tensor, write: Tensor) -> None:
        """Follow it, and any earlier shrinking, with ``x − x @ read @ write.T``."""
        read, write = read.to(self.mean), write.to(self.mean)
        if self.read is not None and self.write is not None:
            read = torch.cat([self.read, read - self.read @ (self.write.T @ read)], 1)
            write = torch.cat([self.write, write], 1)
        self.read, self.write = read, write

    def forward(self, features: Tensor) -> Tensor:
        x = (features - self.mean) / self.std
        return x if self.read is None or self.write is None else x - x @ self.read @ self.write.T


class Whiten(nn.Module):
    """A fixed linear map, the identity until ``matrix`` is set.

    It changes nothing that a linear layer can learn, but lets Adam converge under a penalty that is
    far stiffer along some directions, and lets a factorised guide follow those directions.
    """

    matrix: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("matrix", torch.eye(size))

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.matrix


def _make_room(module: Standardize, state: dict[str, Tensor], prefix: str, *args: object) -> None:
    if f"{prefix}read" in state:
        module.read, module.write = (
            state[prefix + n].to(module.mean, copy=True) for n in ("read", "write")
        )


def activation_moments(
    inputs: Tensor, weight: tuple[Tensor, Tensor], bias: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Mean and variance of a linear layer's output, given its ``(loc, scale)``s (VIL Eq. 12)."""
    mean = nn.functional.linear(inputs, weight[0], bias[0])
    variance = nn.functional.linear(inputs.square(), weight[1].square(), bias[1].square())
    return mean, variance


def with_further_classes(logits: Tensor, classes: int) -> Tensor:
    """A class that the classifier lacks gets the mean of its logits."""
    if not (further := classes - logits.shape[-1]):
        return logits
    return torch.cat([logits, *[logits.mean(-1, keepdim=True)] * further], -1)


class SiteEffect(nn.Module):
    """What a site does to a classifier's logits::

        (scale·classify(x − shift) + weight·x + offset) / distance(x) + bias

    ``offset`` can be made Bayesian, to carry what is not known of the site. ``distance`` is
    ``precision·|x − centre|²`` and at least 1, so an unusual image gets less sure an answer, as it
    would under Student's t noise. It may have more classes than the classifier.
    """

    shift: Tensor
    scale: Tensor
    weight: Tensor
    bias: Tensor
    centre: Tensor
    precision: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        shapes = {
            "shift": [width],
            "centre": [width],
            "weight": [classes, width],
            "bias": [classes],
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("precision", torch.zeros(()))
        self.offset = nn.Parameter(torch.zeros(classes))

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor, **others: Tensor) -> "SiteEffect":
        """With these values. The rest have no effect."""
        effect = cls(weight.shape[1], len(weight))
        effect.load_state_dict(effect.state_dict() | {"weight": weight, "bias": bias} | others)
        return effect

    def distance(self, embedding: Tensor) -> Tensor:
        """``[images, 1]``, and at least 1."""
        squares = (embedding - self.centre).square().sum(-1, keepdim=True)
        return (self.precision * squares).clamp(min=1)

    def forward(self, logits: Tensor, embedding: Tensor) -> Tensor:
        logits = with_further_classes(logits, len(self.bias))
        evidence = self.scale * logits + embedding @ self.weight.T + self.offset
        return evidence / self.distance(embedding) + self.bias
