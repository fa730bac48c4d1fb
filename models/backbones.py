"""Networks that turn pixels into a feature vector, behind one interface."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Finetune = Literal["none", "last", "all"]
Entry = Literal["pixels", "last_stage", "features"]

BatchNorm = nn.modules.batchnorm._BatchNorm


class SmallCNN(nn.Sequential):
    """Three convolutions and 128 features, for small images and training from scratch."""

    def __init__(self, channels: int = 3) -> None:
        def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU())

        super().__init__(
            stage(channels, 16, 2),
            stage(16, 32, 2),
            stage(32, 64, 1),
            nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(1024, 128), nn.ReLU()),
        )


class Backbone(nn.Module):
    """Normalises pixels (``uint8``, or floats in [0, 1]), runs ``body`` and pools its output.

    :param spec: JSON from which :func:`rebuild_backbone` makes the same architecture.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        body: nn.Module,
        spec: dict[str, Any],
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        super().__init__()
        self.body = body
        self.spec = spec | {"mean": list(mean), "std": list(std)}
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)
        self.autocast: torch.dtype | None = None
        self._entry: Entry = "pixels"
        self.finetune: Finetune = "all"
        self._live_batchnorm = False
        # Fixed now, since weights that turn Bayesian no longer count as parameters.
        self._earlier, self._last = _split_stages(body)

    def forward(self, inputs: Tensor) -> Tensor:
        if self._entry == "features" or self.spec["kind"] == "none":
            return inputs
        if self._entry == "pixels":
            pixels = inputs / 255 if inputs.dtype == torch.uint8 else inputs
            inputs = (pixels - self.mean) / self.std
        if inputs.dim() == 4 and self.spec["kind"] != "module":  # A user's module may call .view.
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        if self.autocast is None:
            return _pool(self.body(inputs))
        with torch.autocast(inputs.device.type, self.autocast):
            output = self.body(inputs)
        return _pool(output).float()  # The head, its KLs and the aggregation stay in fp32.

    @property
    def trained(self) -> list[nn.Module]:
        return {"none": [], "last": self._last, "all": [self.body]}[self.finetune]

    def set_finetune(self, finetune: Finetune, live_batchnorm: bool = False) -> None:
        """Choose what trains. Unless live, BatchNorm keeps its statistics and its weights."""
        self.finetune, self._live_batchnorm = finetune, live_batchnorm
        self.body.requires_grad_(False)
        for module in self.trained:
            module.requires_grad_(True)
        for module in self._frozen_batchnorm():
            module.requires_grad_(False)
        self.train(self.training)

    def set_memory_format(self, memory_format: torch.memory_format) -> None:
        if self.spec["kind"] != "module":
            self.body.to(memory_format=memory_format)

    def train(self, mode: bool = True) -> Self:
        # The wrapper itself stays in eval mode, or pyro.module warns of every frozen weight.
        super().train(False)
        for module in self.trained:
            module.train(mode)
        for module in self._frozen_batchnorm():
            module.eval()
        return self

    @contextmanager
    def entered_at(self, entry: Entry) -> Iterator[None]:
        """Within this context the inputs are cached activations, and what made them is skipped."""
        skipped = self._earlier if entry == "last_stage" else []
        previous, self._entry = self._entry, entry
        for module in skipped:
            module.forward = _first_argument
        try:
            yield
        finally:
            self._entry = previous
            for module in skipped:
                del module.forward

    def in_last_stage(self, name: str) -> bool:
        """Whether this key of the state dict lies in the last stage or after it."""
        owner = self.get_submodule(name.rpartition(".")[0])
        return any(owner in stage.modules() for stage in self._last)

    def trunk(self, pixels: Tensor) -> Tensor:
        """The input of the last stage."""

        def stop(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            raise _Reached(args[0])

        with self._last[0].register_forward_pre_hook(stop):
            try:
                self(pixels)
            except _Reached as reached:
                return reached.args[0].float()
        raise ValueError("the backbone never calls its last stage")

    @torch.no_grad()
    def can_enter_last_stage(self, pixels: Tensor) -> bool:
        """Whether the stages form a plain chain, so that :meth:`trunk` may be cached."""
        expected = self(pixels)
        try:
            activations = self.trunk(pixels)
            with self.entered_at("last_stage"):
                return torch.allclose(self(activations), expected, atol=1e-4)
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
            return False

    def _frozen_batchnorm(self) -> list[nn.Module]:
        norms: list[nn.Module] = [m for m in self.body.modules() if isinstance(m, BatchNorm)]
        return [] if self._live_batchnorm else norms


class _Reached(Exception):
    """Carries activations out of a forward pass that need not finish."""


def _first_argument(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return inputs


def _pool(output: Any) -> Tensor:
    hidden = output if isinstance(output, Tensor) else output.last_hidden_state
    if hidden.dim() == 4:
        return hidden.mean((2, 3))
    if hidden.dim() == 3:  # The class token beside the mean of the others.
        return torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], dim=-1)
    return hidden


def _split_stages(network: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules before the last stage or block, and those from it on.

    The last stage is the last child with a real share of the weights. A child with nearly all of
    them, or with a list of blocks as a transformer's encoder has, is searched in turn.
    """

    def size(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    total, children = size(network), list(network.children())
    heavy = [index for index, child in enumerate(children) if size(child) > 0.02 * total]
    if not heavy:
        return [], [network]
    before, (stage, *after) = children[: heavy[-1]], children[heavy[-1] :]
    is_list = any(isinstance(module, nn.ModuleList) for module in [stage, *stage.children()])
    if is_list or size(stage) > 0.85 * total:
        earlier, last = _split_stages(stage)
        return before + earlier, last + after
    return before, [stage, *after]
