"""Networks that turn pixels into a feature vector, behind one interface."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ..sharing import replaced, twin
from .pooling import pool, pool_stage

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

    That is ``tail(trunk(pixels))``, cut before the last stage. No call changes the module.

    :param spec: JSON from which ``rebuild_backbone`` makes the same architecture. Its ``pooling``
        names the rule that makes a vector of the output. With ``depths`` above 1, the pooled
        outputs of earlier stages, evenly spaced, follow that vector; or else those of ``stages``.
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
        self.spec: dict[str, Any] = spec | {"mean": list(mean), "std": list(std)}
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)
        self.autocast: torch.dtype | None = None
        self.entry: Entry = "features" if spec["kind"] == "none" else "pixels"
        self.finetune: Finetune = "all"
        self._live_batchnorm = False
        # Fixed now, since weights that turn Bayesian no longer count as parameters.
        paths = {module: path for path, module in body.named_modules()}
        self._earlier, self._last = ([paths[m] for m in part] for part in _split_stages(body))
        self.tapped = self._earlier_stages(spec.get("depths", 1), spec.get("stages", ()))

    def forward(self, inputs: Tensor) -> Tensor:
        """The features ``[images, width]``."""
        if self.entry != "pixels":
            return self.tail(inputs) if self.entry == "last_stage" else inputs
        parts = self.read(inputs)
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def read(self, pixels: Tensor) -> list[Tensor]:
        """The features at each depth, the deepest first."""
        taps = [_PoolingTap(self.body.get_submodule(path)) for path in self.tapped]
        body = replaced(self.body, {tap.stage: tap for tap in taps}) if taps else self.body
        return [self._run(body, self._normalize(pixels)), *(tap.seen[0] for tap in taps)]

    @property
    def members(self) -> tuple[int, ...]:
        """The widths of the features that the model of sites keeps apart, if it is to."""
        return tuple(self.spec.get("members", ()))

    def trunk(self, pixels: Tensor) -> Tensor:
        """The input of the last stage."""
        tap = _Tap(self.last_stage)
        self._run(replaced(self.body, {tap.stage: tap}), self._normalize(pixels))
        return tap.seen[0].float()

    def tail(self, activations: Tensor) -> Tensor:
        """The features, from the input of the last stage."""
        skipped = {self.body.get_submodule(path): _Skip() for path in self._earlier}
        return self._run(replaced(self.body, skipped), activations)

    def starting_at(self, entry: Entry) -> Self:
        """A backbone with these very weights, whose inputs are activations cached at ``entry``."""
        other = twin(self)
        other.entry = entry
        return other

    @property
    def last_stage(self) -> nn.Module:
        """The stage or block at which :meth:`tail` begins."""
        return self.body.get_submodule(self._last[0])

    @property
    def trained(self) -> list[nn.Module]:
        """The modules that fine-tuning changes."""
        paths = {"none": [], "last": self._last, "all": [""]}[self.finetune]
        return [self.body.get_submodule(path) for path in paths]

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
        """Lay the convolutions' weights out anew, unless the body is the user's own."""
        if self.spec["kind"] != "module":
            self.body.to(memory_format=memory_format)

    def train(self, mode: bool = True) -> Self:
        """Only what is fine-tuned leaves eval mode, or ``pyro.module`` warns of frozen weights."""
        if not mode and not any(module.training for module in self.modules()):
            return self  # Every prediction asks, and setting each flag takes milliseconds.
        super().train(False)
        for module in self.trained:
            module.train(mode)
        for module in self._frozen_batchnorm():
            module.eval()
        return self

    def in_last_stage(self, name: str) -> bool:
        """Whether this key of the state dict lies in the last stage or after it."""
        return any(name.startswith(f"body.{path}.".replace("..", ".")) for path in self._last)

    @torch.no_grad()
    def can_enter_last_stage(self, pixels: Tensor) -> bool:
        """Whether the stages form a plain chain, so that :meth:`trunk` may be cached."""
        if self.tapped:
            return False
        expected = self(pixels)
        try:
            return torch.allclose(self.tail(self.trunk(pixels)), expected, atol=1e-4)
        except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False

    @torch.enable_grad()
    def require_gradients(self, pixels: Tensor) -> None:
        """Raise a ``ValueError`` if the features do not depend on what is to be fine-tuned."""
        if not self.trained:
            return
        weights = [weight for weight in self.trained[0].parameters() if weight.requires_grad]
        features = self(pixels)
        if weights and features.requires_grad:
            gradients = torch.autograd.grad(features.sum(), weights, allow_unused=True)
            if any(gradient is not None for gradient in gradients):
                return
        part = self._last[0] if self.finetune == "last" else ""
        raise ValueError(
            f"finetune is '{self.finetune}', but no gradient reaches "
            f"{f'the last stage ({part})' if part else 'the backbone'}. Choose another finetune."
        )

    def stored_weights(self) -> dict[str, Tensor]:
        """The state dict, in a layout that other versions of the body's library can read."""
        return self.state_dict()

    def load_stored_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load :meth:`stored_weights`, or a plain state dict, written under any such version."""
        self.load_state_dict(weights)

    def stored_name(self, name: str) -> str:
        """A site such as ``backbone.body.conv.weight``, or a key that extends one, as stored."""
        return name

    def live_name(self, name: str) -> str:
        """The inverse of :meth:`stored_name`."""
        return name

    def _normalize(self, pixels: Tensor) -> Tensor:
        pixels = pixels / 255 if pixels.dtype == torch.uint8 else pixels
        return ((pixels.flip(1) if self.spec.get("bgr") else pixels) - self.mean) / self.std

    def _run(self, body: nn.Module, inputs: Tensor) -> Tensor:
        if inputs.dim() == 4 and self.spec["kind"] != "module":  # A user's module may call .view.
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        if self.autocast is None:
            return pool(self._call(body, inputs), self.spec)
        with torch.autocast(inputs.device.type, self.autocast):
            output = self._call(body, inputs)
        return pool(output, self.spec).float()  # The head, its KLs and the aggregation stay fp32.

    def _call(self, body: nn.Module, inputs: Tensor) -> Any:
        return body(inputs)

    def _earlier_stages(self, depths: int, named: Sequence[int]) -> list[str]:
        kind = type(self.last_stage)
        stages = [path for path in self._earlier if type(self.body.get_submodule(path)) is kind]
        if not 1 <= depths <= len(stages) + 1:
            raise ValueError(f"depths is {depths}, and this backbone offers 1 to {len(stages) + 1}")
        if len(set(named)) < len(named) or not all(1 <= each <= len(stages) for each in named):
            raise ValueError(f"it has {len(stages)} stages before its last: name each at most once")
        spaced = [(len(stages) + 1) * index // depths for index in range(1, depths)]
        return [stages[number - 1] for number in named or spaced]

    def _frozen_batchnorm(self) -> list[nn.Module]:
        norms: list[nn.Module] = [m for m in self.body.modules() if isinstance(m, BatchNorm)]
        return [] if self._live_batchnorm else norms


class _Skip(nn.Module):
    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return inputs


class _Tap(nn.Module):
    """Stands in for a stage during one call, and keeps what went into it."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = stage
        self.seen: list[Tensor] = []

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.seen.append(inputs.clone())  # The stage may work in place.
        return self.stage(inputs, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The stage's parent may read its attributes."""
        stage = self._modules["stage"]
        return stage if name == "stage" else getattr(stage, name)


class _PoolingTap(_Tap):
    """Keeps the mean of what came out of the stage instead."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.stage(*args, **kwargs)
        self.seen.append(pool_stage(output))
        return output


def probe_pixels(size: int) -> Tensor:
    """A batch of one fixed pattern, to learn what a backbone does."""
    return torch.arange(3 * size**2).view(1, 3, size, size).sin().abs()


def _split_stages(network: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules before the last stage or block, and those from it on.

    The last stage is the last child with a real share of the weights, other than attention
    pooling. A child with nearly all of them, or with a list of blocks as a transformer's encoder
    has, is searched in turn.
    """

    def size(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    total, children = size(network), list(network.children())
    heavy = [
        index
        for index, child in enumerate(children)
        if size(child) > 0.02 * total and "AttentionPool" not in type(child).__name__
    ]
    if not heavy:
        return [], [network]
    before, (stage, *after) = children[: heavy[-1]], children[heavy[-1] :]
    is_list = any(isinstance(module, nn.ModuleList) for module in [stage, *stage.children()])
    if is_list or size(stage) > 0.85 * total:
        earlier, last = _split_stages(stage)
        return before + earlier, last + after
    return before, [stage, *after]
