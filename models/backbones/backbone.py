"""Networks that turn pixels into a feature vector, behind one interface."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ..sharing import replaced, twin
from .adapters import Adapted, Adapter, adaptable_layers
from .pooling import pool
from .stages import PoolingTap, ReachedError, Resume, Skip, Stop, split_stages
from .tuning import Tuning

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Entry = Literal["pixels", "tail", "features"]

BatchNorm = nn.modules.batchnorm._BatchNorm
_OF_ADAPTERS = ("adapters", "is_cut")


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

    That is ``tail(trunk(pixels))``, cut before the last stage, or before the first that has
    ``adapters``. No call changes the module.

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
        self.tuning = Tuning("all")
        # Fixed now, since weights that turn Bayesian no longer count as parameters.
        paths = {module: path for path, module in body.named_modules()}
        self._earlier, self._last = ([paths[m] for m in part] for part in split_stages(body))
        self.tapped = self._earlier_stages(spec.get("depths", 1), spec.get("stages", ()))
        self._build_adapters()

    def forward(self, inputs: Tensor) -> Tensor:
        """The features ``[images, width]``."""
        if self.entry != "pixels":
            return self.tail(inputs) if self.entry == "tail" else inputs
        parts = self.read(inputs)
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def read(self, pixels: Tensor) -> list[Tensor]:
        """The features at each depth, the deepest first."""
        taps = [PoolingTap(self.body.get_submodule(path)) for path in self.tapped]
        body = replaced(self.body, {tap.original: tap for tap in taps}) if taps else self.body
        return [self._run(body, self._normalize(pixels)), *(tap.seen[0] for tap in taps)]

    @property
    def members(self) -> tuple[int, ...]:
        """The widths of the features that the model of sites keeps apart, if it is to."""
        return tuple(self.spec.get("members", ()))

    def trunk(self, pixels: Tensor) -> Tensor:
        """The input of :meth:`tail`."""
        first = self.body.get_submodule(self._tail[0])
        try:
            self._run(replaced(self.body, {first: Stop(first)}), self._normalize(pixels))
        except ReachedError as reached:
            return reached.args[0].float()
        raise ValueError(f"this backbone never calls {self._tail[0]}")

    def tail(self, activations: Tensor) -> Tensor:
        """The features, from the output of :meth:`trunk`."""
        modules = (self.body.get_submodule(p) for p in self._earlier if p not in self._tail)
        earlier = [m for each in modules for m in (each if type(each) is nn.ModuleList else [each])]
        if not self.has_adapters:
            return self._run(replaced(self.body, {m: Skip(m) for m in earlier}), activations)
        # One blank image passes the stem, after which a transformer may add tokens or positions.
        first, size = self.body.get_submodule(self._tail[0]), self.spec["adapters"]["image_size"]
        parts = {m: Skip(m) for m in earlier[1:]} | {first: Resume(first, activations)}
        return self._run(replaced(self.body, parts), activations.new_zeros(1, 3, size, size))

    def starting_at(self, entry: Entry) -> Self:
        """A backbone with these very weights, whose inputs are activations cached at ``entry``."""
        other = twin(self)
        other.entry = entry
        return other

    @property
    def last_stage(self) -> nn.Module:
        """The last stage or block."""
        return self.body.get_submodule(self._last[0])

    @property
    def trained(self) -> list[nn.Module]:
        """The modules that fine-tuning changes."""
        if self.tuning.part == "adapters":
            return [self.adapters]
        paths = {"none": [], "last": self._last, "all": [""]}[self.tuning.part]
        return [self.body.get_submodule(path) for path in paths]

    def tune(self, tuning: Tuning) -> None:
        """Choose what trains."""
        self.tuning = tuning
        self.requires_grad_(False)
        for module in self.trained:
            module.requires_grad_(True)
        for module in self._frozen_batchnorm():
            module.requires_grad_(False)
        self.train(self.training)

    def add_adapters(self, probe: Tensor, rank: int, share: float) -> None:
        """Give the linear layers of this ``share`` of the stages, the last ones, an adapter each.

        :param probe: a batch of pixels, which shows how the backbone runs.
        """
        earlier = self._stages()
        count = math.ceil(share * (len(earlier) + 1))
        stages = [*earlier[len(earlier) + 1 - count :], self._last[0]]
        layers = adaptable_layers(map(self.body.get_submodule, stages), lambda: self(probe))
        if not layers:
            raise ValueError(
                "adapters need linear layers, as transformers and ConvNeXts have, and this "
                "backbone's last stages have none. Set finetune to last."
            )
        weights = [f"body.{n}.weight" for n, each in self.body.named_modules() if each in layers]
        names = [_layer_of(self.stored_name(weight)) for weight in weights]
        adapters = {"rank": rank, "stages": count, "layers": names, "image_size": probe.shape[-1]}
        self.spec = self.spec | {"adapters": adapters}
        self._build_adapters()
        self.spec["is_cut"] = self.can_enter_tail(probe)

    @property
    def has_adapters(self) -> bool:
        """Whether it has any, be they trained or not."""
        return "adapters" in self.spec

    @property
    def is_cut(self) -> bool:
        """Whether it has adapters, whose every draw can share one pass of :meth:`trunk`."""
        return self.spec.get("is_cut", False)

    def merged(self) -> Self:
        """A copy whose layers have taken in their adapters, which must be point weights."""
        other = copy.deepcopy(self)
        for network in [module for module in other.modules() if isinstance(module, Backbone)]:
            for layer, adapter in network._adapted_layers():
                adapter.merge_into(layer)
            network.spec = {n: x for n, x in network.spec.items() if n not in _OF_ADAPTERS}
            network._build_adapters()
        return other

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

    def in_tail(self, name: str) -> bool:
        """Whether this key of the state dict belongs to :meth:`tail`."""
        prefixes = (f"body.{path}.".replace("..", ".") for path in self._tail)
        return name.startswith(("adapters.", *prefixes))

    @torch.no_grad()
    def can_enter_tail(self, pixels: Tensor) -> bool:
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
        part = self._last[0] if self.tuning.part == "last" else ""
        raise ValueError(
            f"finetune is '{self.tuning.part}', but no gradient reaches "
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
        if adapted := {layer: Adapted(layer, adapter) for layer, adapter in self._adapted_layers()}:
            body = replaced(body, adapted)
        if inputs.dim() == 4 and self.spec["kind"] != "module":  # A user's module may call .view.
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        if self.autocast is None:
            return pool(self._call(body, inputs), self.spec)
        with torch.autocast(inputs.device.type, self.autocast):
            output = self._call(body, inputs)
        return pool(output, self.spec).float()  # The head, its KLs and the aggregation stay fp32.

    def _call(self, body: nn.Module, inputs: Tensor) -> Any:
        return body(inputs)

    def _build_adapters(self) -> None:
        """As the spec lists them. They lie beside the body, whose weights keep their names."""
        spec = self.spec.get("adapters", {"layers": [], "stages": 1})
        self.adapters, self._adapted = nn.ModuleDict(), {}
        for name in spec["layers"]:
            key, path = name.replace(".", "_"), _layer_of(self.live_name(f"body.{name}.weight"))
            layer, self._adapted[key] = self.body.get_submodule(path), path
            self.adapters[key] = Adapter(layer, name, spec["rank"])
        first = (
            self._earlier.index(self._stages()[1 - spec["stages"]]) if spec["stages"] > 1 else None
        )
        self._tail = self._last if first is None else self._earlier[first:] + self._last

    def _adapted_layers(self) -> list[tuple[nn.Module, Any]]:
        return [(self.body.get_submodule(p), self.adapters[k]) for k, p in self._adapted.items()]

    def _stages(self) -> list[str]:
        """Those before the last."""
        kind = type(self.last_stage)
        return [path for path in self._earlier if type(self.body.get_submodule(path)) is kind]

    def _earlier_stages(self, depths: int, named: Sequence[int]) -> list[str]:
        stages = self._stages()
        if not 1 <= depths <= len(stages) + 1:
            raise ValueError(f"depths is {depths}, and this backbone offers 1 to {len(stages) + 1}")
        if len(set(named)) < len(named) or not all(1 <= each <= len(stages) for each in named):
            raise ValueError(f"it has {len(stages)} stages before its last: name each at most once")
        spaced = [(len(stages) + 1) * index // depths for index in range(1, depths)]
        return [stages[number - 1] for number in named or spaced]

    def _frozen_batchnorm(self) -> list[nn.Module]:
        norms: list[nn.Module] = [m for m in self.body.modules() if isinstance(m, BatchNorm)]
        return [] if self.tuning.live_batchnorm else norms


def _layer_of(weight: str) -> str:
    return weight.removeprefix("body.").removesuffix(".weight")


def probe_pixels(size: int) -> Tensor:
    """A batch of one fixed pattern, to learn what a backbone does."""
    return torch.arange(3 * size**2).view(1, 3, size, size).sin().abs()
