"""What a method trains, and what it trains on."""

import copy
import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import pyro
import torch
from torch import Tensor

from pyvil.errors import PyvilError
from pyvil.guides import Gaussian, GaussianGuide, MeanFieldGuide
from pyvil.guides.gaussian import Moments, Weights
from pyvil.guides.mean_field import guide_for
from pyvil.methods.shifts import Shifts
from pyvil.models import Backbone, Classifier
from pyvil.models.backbones.adapters import is_adapter
from pyvil.models.backbones.backbone import probe_pixels
from pyvil.models.bayesian import make_bayesian, make_point, weight_names, weight_sites
from pyvil.models.layers import SITE_OFFSET, SiteEffect
from pyvil.models.priors import NormalPrior, Prior, ScaleMixturePrior
from pyvil.models.sharing import twin
from pyvil.models.sites import Summary
from pyvil.settings import Settings

#: A prediction draws the adapters once, and reflects that draw in their mean.
_ADAPTER_DRAWS = 2


@dataclass(eq=False)
class Learner:
    """A network and its guides, handed from each stage of a chain to the next."""

    model: Classifier
    guide: GaussianGuide = field(default_factory=lambda: MeanFieldGuide({}))
    domain_guides: dict[str, GaussianGuide] = field(default_factory=dict)
    #: The weight of each part's KL to its prior, as a multiple of 1/N.
    kl_weight: dict[str, float] = field(default_factory=dict)
    #: The state of the first method's helpers, for the stages that repeat that method.
    helpers: dict[str, Tensor] = field(default_factory=dict)
    #: The user's own prior for some of the head's weights, should a method make them Bayesian.
    priors: dict[str, Any] = field(default_factory=dict)
    #: The model of sites, for as long as the head is nothing but its discriminant.
    closed_form: Shifts | None = None

    @property
    def backbone(self) -> Backbone:
        return cast(Backbone, self.model.backbone)

    @property
    def device(self) -> torch.device:
        return self.model.standardize.mean.device

    @property
    def has_bayesian_backbone(self) -> bool:
        return any(site.startswith("backbone.") for site in self.guide.sites)

    def to(self, device: torch.device) -> "Learner":
        for module in [self.model, self.guide, *self.domain_guides.values()]:
            module.to(device)
        return self

    def count_passes(self, draws: int) -> int:
        """How many draws of the backbone there are among so many of the network.

        The head's draws cost next to nothing, so several share each draw of the adapters.
        """
        if not (draws and self.has_bayesian_backbone):
            return 1
        return draws if self.backbone.tuning.part != "adapters" else min(draws, _ADAPTER_DRAWS)

    def draws(self, count: int, seed: int = 0) -> Iterator[Weights]:
        """The weights that a prediction averages over."""
        return itertools.chain.from_iterable(self.passes(count, seed))

    def passes(self, count: int, seed: int = 0) -> Iterator[Iterator[Weights]]:
        """The same, in groups that share the backbone's weights."""
        q, passes = self.guide.gaussian(), self.count_passes(count)
        inside = [site for site in q.loc if site.startswith("backbone.") and passes < count]
        backbones = q.only(inside).draws(passes, seed + 1, mirrored=True)
        mirrored = self.model.linear or SITE_OFFSET in self.guide.sites
        others = q.only(q.loc.keys() - inside).draws(count, seed, mirrored)
        for backbone, group in zip(backbones, np.array_split(range(max(count, 1)), passes)):
            yield map(backbone.__or__, itertools.islice(others, len(group)))

    def without_adapters(self) -> "Learner":
        """One whose features are the pretrained backbone's, as before any adapter had trained."""
        other = copy.deepcopy(self)
        other.collapse(list(filter(is_adapter, other.guide.sites)))
        adapters = filter(is_adapter, weight_names(other.model))
        other.start_at(dict.fromkeys(adapters, torch.zeros(())))
        return other

    def tune(self, settings: Settings) -> None:
        """Train what these settings say of the backbone. The rest of it becomes point weights."""
        tune_backbone(self.backbone, settings)
        trained = {layer for module in self.backbone.trained for layer in module.modules()}
        sites = weight_sites(self.model).items()
        self.collapse(
            [n for n, (layer, _) in sites if n.startswith("backbone.") and layer not in trained]
        )
        self.backbone.tune(settings.tuning)  # Freezes what was collapsed.

    def make_adapters_bayesian(self, settings: Settings) -> Moments:
        """Put VIL's prior on those that train, and return where their posterior starts."""
        names = list(filter(is_adapter, self.featurizer_weights()))
        if weights := self.make_bayesian(names, ScaleMixturePrior()):
            self.kl_weight["backbone"] = settings.kl_adapters
        return {n: (w, torch.full_like(w, settings.adapter_init_scale)) for n, w in weights.items()}

    @pyro.settings.context(module_local_params=False)  # As when the modules were made.
    def at_site(self, effect: SiteEffect | None, offset_scale: Tensor | None = None) -> "Learner":
        """A learner that shares these weights, and has this site's effect in place of any other.

        :param offset_scale: makes the effect's offset a Gaussian site of the model and the guide.
        """
        model, guide = twin(self.model), twin(self.guide)
        model.site_effect = effect and copy.deepcopy(effect).to(self.device)
        guide.sites = tuple(site for site in guide.sites if site != SITE_OFFSET)
        guide._modules.pop("site_effect", None)
        if offset_scale is not None:
            prior = NormalPrior(offset_scale.max().item(), centred=True)
            loc = make_bayesian(model, prior, [SITE_OFFSET])
            own = GaussianGuide(Gaussian(loc, {SITE_OFFSET: offset_scale.to(self.device)}))
            guide.add_module("site_effect", own.site("site_effect"))
            guide.sites += (SITE_OFFSET,)
        return replace(self, model=model, guide=guide, closed_form=None)

    def start_at(self, weights: Mapping[str, Tensor]) -> None:
        """Set these weights, or the means of their posterior, for every domain."""
        guides = [self.guide, *self.domain_guides.values()]
        places: list[Mapping[str, Tensor]] = [each.gaussian().loc for each in guides]
        places.append(dict(self.model.named_parameters()))
        for place, (name, value) in itertools.product(places, weights.items()):
            if name in place:
                place[name].detach().copy_(value)

    def digest(self) -> str:
        return tensor_digest(self.model.state_dict() | self.guide.state_dict(prefix="guide."))

    def featurizer_weights(self) -> list[str]:
        """The trainable point weights before the classifier."""
        names = weight_names(self.model, trainable_only=True)
        return [name for name in names if not name.startswith(("classifier.", "likelihood."))]

    def make_bayesian(self, names: list[str], default: Prior) -> dict[str, Tensor]:
        """Turn these weights into sites, and return their values."""
        return {
            name: make_bayesian(self.model, self.priors.get(name, default), [name])[name]
            for name in names
        }

    def add_sites(self, guide: GaussianGuide) -> None:
        self.guide = guide_for(self.guide.gaussian() | guide.gaussian())

    def collapse(self, sites: list[str]) -> None:
        """Turn these sites into point weights at their posterior mean."""
        q = self.guide.gaussian()
        make_point(self.model, {site: q.loc[site] for site in sites})
        self.guide = guide_for(q.only(q.loc.keys() - sites))

    def moving_tensors(self) -> dict[str, Tensor]:
        """Everything that training may change, by name. These are the live tensors."""
        tensors: dict[str, Tensor] = {
            name: weight
            for name, weight in self.model.named_parameters("model")
            if weight.requires_grad
        }
        tensors |= {
            n: b for n, b in self.model.named_buffers("model") if not n.endswith("prior_loc")
        }
        for index, guide in enumerate([self.guide, *self.domain_guides.values()]):
            tensors |= dict(guide.named_parameters(f"guide{index}"))
        return {name: tensor.detach() for name, tensor in tensors.items()}


def tune_backbone(backbone: Backbone, settings: Settings) -> None:
    """Give it any adapters that it is to have and lacks, and choose what of it trains."""
    if settings.tuning.part == "adapters" and not backbone.has_adapters:
        probe = probe_pixels(settings.image_size).to(backbone.mean.device)
        try:
            backbone.eval().add_adapters(probe, settings.adapter_rank, settings.adapter_share)
        except ValueError as error:
            raise PyvilError(str(error)) from error
    backbone.tune(settings.tuning)


@dataclass(frozen=True)
class Task:
    """The training split, as positions in the lists of classes and of source domains."""

    labels: np.ndarray
    domains: np.ndarray
    domain_names: list[str]
    #: Computes each example's standardised features under the learner as it is now, on the CPU.
    embeddings: Callable[[], Tensor] = lambda: torch.empty(0)
    #: Computes their summary, with the views that these settings ask for.
    summary: Callable[[Settings], Summary] = lambda settings: Summary.total([])


@dataclass(frozen=True)
class Batch:
    """A step's inputs (pixels, or activations from the cache), with class and domain indices."""

    inputs: Tensor
    labels: Tensor
    domains: Tensor
    #: The same as ``domains``, on the host, so that splitting never waits for the device.
    host_domains: np.ndarray
    #: The inputs as cached views would shift them, if there are any.
    views: Tensor | None = None
    view_weight: float = 0.3

    def __len__(self) -> int:
        return len(self.host_domains)

    def domain_slices(self) -> list[Any]:
        """The rows of each domain: slices if the batch is ordered by domain, as by default."""
        rows = [np.flatnonzero(self.host_domains == each) for each in np.unique(self.host_domains)]
        return [slice(r[0], r[-1] + 1) if r[-1] - r[0] + 1 == len(r) else r for r in rows]

    def by_domain(self) -> list["Batch"]:
        """A batch for each domain."""
        names = [name for name, value in vars(self).items() if hasattr(value, "shape")]
        return [
            replace(self, **{name: getattr(self, name)[rows] for name in names})
            for rows in self.domain_slices()
        ]


#: Digests by the checksums of their tensors. A run asks for its backbone's a dozen times.
_DIGESTS: dict[tuple[tuple[int, int], ...], str] = {}
_MOST_DIGESTS = 64


def tensor_digest(tensors: Mapping[str, Tensor]) -> str:
    contents = [
        tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data
        for _, tensor in sorted(tensors.items())
    ]
    checksums = tuple((len(content), zlib.crc32(content)) for content in contents)
    if (known := _DIGESTS.get(checksums)) is None:
        digest = hashlib.sha256()
        for content in contents:
            digest.update(content)
        if len(_DIGESTS) >= _MOST_DIGESTS:
            _DIGESTS.clear()
        known = _DIGESTS[checksums] = digest.hexdigest()[:16]
    return known
