"""A new site as a random effect, whose prior comes from the source domains.

An image of class c at a site has the embedding::

    x = class mean[c] + shift + class effect[c] + noise,        c ~ Categorical(mix)

The shift and the class effects are Gaussian, so they are integrated out in closed form. That
leaves two opinions of each image: the sources', once the shift is removed, and that of the site's
other images. :func:`site_model` weighs them, and :func:`infer_site` alternates between SVI on that
model and collapsed variational updates of the unknown labels (Teh, Newman and Welling, 2006).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from .discriminant import Discriminant, leave_one_out

#: Priors, each as the number of images that it is worth: an even mix, no shift, no class effect.
EVEN_MIX, NO_SHIFT, NO_CLASS_EFFECT = 4.5, 30.0, 35.0
#: The least and the most that the unadapted model's votes are worth as evidence of the mix.
VOTES = (4.0, 200.0)
#: The inferred labels are worth this many times as much.
INFERRED = 5.0
#: The prior median of the weight on the site's own opinion. It is above 1 because the covariance
#: that stands in for the noise's also holds the differences between classes.
SITE_TRUST = 3.0
#: Added to the site's covariance, in units of its mean variance.
RIDGE = 2.0
_ROUNDS, _SWEEPS, _STEPS, _REHEARSALS = 8, 4, 5, 3
_SMOOTHING = 0.1
#: The prior scale of the offsets, and of the logarithms of the weights.
_SPREAD = 0.5


@dataclass(frozen=True)
class SiteEffect:
    """What adapts a classifier: ``scale * classify(x - shift) + x @ weight + bias``."""

    shift: Tensor
    scale: Tensor
    weight: Tensor
    bias: Tensor

    def __call__(self, classify: Callable[[Tensor], Tensor], embeddings: Tensor) -> Tensor:
        """The adapted logits. Each image's depend on that image alone."""
        return self.adjust(classify(embeddings - self.shift), embeddings)

    def adjust(self, logits: Tensor, embeddings: Tensor) -> Tensor:
        """The adapted logits, given the classifier's for ``embeddings - shift``."""
        return self.scale * logits + embeddings @ self.weight + self.bias

    def to(self, device: torch.device) -> "SiteEffect":
        """The same effect on a device."""
        return SiteEffect(*(part.to(device) for part in vars(self).values()))


@dataclass(frozen=True)
class SourcePrior:
    """What the source domains say of a site that has yet to be seen."""

    probe: Discriminant
    #: Brings the classifier's logits to the scale of the probe's.
    match: float
    #: The factor that calibrates a left-out source's logits, once its shift is removed.
    trust: float
    #: How many random labels tell as much about the mix as the worst left-out source's votes.
    votes: float

    @classmethod
    def fit(
        cls, embeddings: Tensor, labels: Tensor, domains: Tensor, logits: Tensor
    ) -> "SourcePrior":
        """From labelled source embeddings, and the classifier's ``logits`` for them."""
        classes = logits.shape[1]
        probe = Discriminant.fit(embeddings, labels, domains, classes)
        match = _centred(probe(embeddings))[:, probe.known].std() / (_centred(logits).std() + 1e-9)
        scales = torch.logspace(-2, 0.5, 26)
        losses, errors = [], []
        for rows, others in leave_one_out(embeddings, labels, domains, classes):
            x, y = embeddings[rows], labels[rows]
            mix = y.bincount(minlength=classes) / len(y)
            errors.append((others(x).softmax(1).mean(0) - mix).square().sum())
            centred = others(x - x.mean(0) + mix @ others.means)
            losses.append(torch.stack([cross_entropy(s * centred, y) for s in scales]))
        if not losses:  # One source says nothing of how sites differ, so assume that they do.
            return cls(probe, match.item(), 0.3, VOTES[0])
        votes = (1 - 1 / classes) / max(errors)
        trust = scales[torch.stack(losses).mean(0).argmin()]
        return cls(probe, match.item(), trust.item(), votes.clamp(*VOTES).item())


class SitePosterior(NamedTuple):
    """What :func:`infer_site` finds."""

    effect: SiteEffect
    #: The posterior mean of the site's class shares.
    mix: Tensor
    #: From 0, the unadapted model, to 1: how far the site's images outweigh the prior.
    strength: float


def site_model(opinions: Tensor, labels: Tensor, counts: Tensor, trust: Tensor) -> None:
    """The Pyro model of a site's labels, with the Gaussian effects integrated out.

    :param opinions: ``[labelled images, classes, 2]``, the sources' logits and the site's own.
    :param counts: the evidence of the mix, as a number of images per class.
    :param trust: the prior medians of the two opinions' weights.
    """
    classes = len(counts)
    mix = pyro.sample("mix", dist.Dirichlet(torch.full([classes], EVEN_MIX / classes)))
    pyro.factor("counts", (counts * mix.log()).sum(-1))
    weights = pyro.sample("trust", dist.LogNormal(trust.log(), _SPREAD).to_event(1))
    offset = pyro.sample("offset", dist.Normal(torch.zeros(classes), _SPREAD).to_event(1))
    if len(labels):
        with pyro.plate("labelled", len(labels)):
            logits = _weigh(opinions, mix, weights, offset)
            pyro.sample("label", dist.Categorical(logits=logits), obs=labels)


class SiteGuide(nn.Module):
    """A guide for :func:`site_model`. It starts at the exact posterior of a site with no labels."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.tilt = nn.Parameter(torch.zeros(classes))
        # Two weights, as logarithms relative to their prior medians, then the offsets.
        self.loc = nn.Parameter(torch.zeros(2 + classes))
        self.log_scale = nn.Parameter(torch.full([2 + classes], _SPREAD).log())

    def posterior(self, counts: Tensor, trust: Tensor) -> dict[str, dist.TorchDistribution]:
        """The distribution of each latent site."""
        loc, scale = self.loc, self.log_scale.exp()
        return {
            "mix": dist.Dirichlet((EVEN_MIX / len(counts) + counts) * self.tilt.exp()),
            "trust": dist.LogNormal(trust.log() + loc[:2], scale[:2]).to_event(1),
            "offset": dist.Normal(loc[2:], scale[2:]).to_event(1),
        }

    @torch.no_grad()
    def centre(self, counts: Tensor, trust: Tensor) -> dict[str, Tensor]:
        """The mean of the mix, and the medians of the rest."""
        mix = self.posterior(counts, trust)["mix"].mean
        return {"mix": mix, "trust": trust * self.loc[:2].exp(), "offset": self.loc[2:].clone()}

    def forward(self, opinions: Tensor, labels: Tensor, counts: Tensor, trust: Tensor) -> None:
        pyro.module("site", self)
        for name, distribution in self.posterior(counts, trust).items():
            pyro.sample(name, distribution)


def infer_site(
    prior: SourcePrior,
    classify: Callable[[Tensor], Tensor],
    embeddings: Tensor,
    labels: Tensor | None = None,
    mix: Tensor | None = None,
    seed: int = 0,
) -> SitePosterior:
    """Fit a site's effect to its images, leaving the random seed and the param store as they were.

    :param classify: the unadapted classifier, from embeddings to logits.
    :param labels: class indices, with -1 for an image that has no label.
    :param mix: the share of each class at the site, if it is known.
    """
    size, classes = len(embeddings), len(prior.probe.means)
    labels = torch.full([size], -1) if labels is None else labels
    given = labels >= 0
    truth = one_hot(labels[given], classes).float()
    strength = size**2 / (size**2 + NO_SHIFT**2)
    neighbours = _Neighbours(embeddings, prior.probe)
    weight, bias = (part * strength / 2 * prior.probe.known for part in prior.probe.linear())
    scale = prior.match * (1 - strength / 2)

    with torch.no_grad():
        beliefs = classify(embeddings).softmax(1)
    votes = beliefs.mean(0)
    worth = strength / (1 / prior.votes + 1 / size)

    def counts() -> Tensor:
        return worth * (votes + INFERRED * beliefs.mean(0)) + truth.sum(0)

    trust = torch.tensor([prior.trust, SITE_TRUST * strength])
    known = {} if mix is None else {"mix": (mix + 1e-3) / (mix + 1e-3).sum()}
    guide = SiteGuide(classes)
    svi = pyro.infer.SVI(
        poutine.condition(site_model, data=known),
        poutine.block(guide, hide=list(known)) if known else guide,
        pyro.optim.ClippedAdam({"lr": 0.15, "lrd": 0.15 ** (1 / (_ROUNDS * _STEPS))}),
        Trace_ELBO(num_particles=32, vectorize_particles=True, max_plate_nesting=1),
    )

    point = guide.centre(counts(), trust) | known
    own = torch.zeros(size, classes)
    with torch.random.fork_rng([]), pyro.get_param_store().scope(), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        for _ in range(_ROUNDS):
            # A site's mean confounds its shift with its mix: only what the mix leaves is shift.
            shift = strength * (neighbours.centre - point["mix"] @ prior.probe.means)
            sources = SiteEffect(shift, torch.tensor(scale), weight, bias - shift @ weight)
            with torch.no_grad():
                theirs = _centred(sources(classify, embeddings))
            for _ in range(_SWEEPS):
                update = _weigh(torch.stack([theirs, own], -1), *point.values()).softmax(1)
                beliefs = (beliefs + update) / 2
                beliefs[given] = truth
                own = neighbours.opinions(beliefs)
            evidence = torch.stack([theirs, own], -1)[given], labels[given], counts(), trust
            for _ in range(_STEPS if given.any() else 0):
                svi.step(*evidence)
            point = guide.centre(counts(), trust) | known

    (a, b), (own_weight, own_bias) = point["trust"], neighbours.linear(own)
    effect = SiteEffect(
        shift,
        a * sources.scale,
        a * sources.weight + b * own_weight,
        a * sources.bias + b * own_bias + point["mix"].log() + point["offset"],
    )
    return SitePosterior(effect, point["mix"], strength)


def rehearse(
    prior: SourcePrior,
    embeddings: Tensor,
    labels: Tensor,
    domains: Tensor,
    size: int,
    has_mix: bool,
) -> Iterator[tuple[Tensor, Tensor]]:
    """The logits and labels of a few sources, each left out and adapted to as if it were a site.

    They show how overconfident adapting to ``size`` unlabelled images makes a classifier.
    """
    classes = len(prior.probe.means)
    for rows, probe in islice(leave_one_out(embeddings, labels, domains, classes), _REHEARSALS):
        x, y = embeddings[rows], labels[rows]
        shown = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))[:size]
        mix = y.bincount(minlength=classes) / len(y) if has_mix else None
        site = infer_site(replace(prior, probe=probe, match=1.0), probe, x[shown], mix=mix)
        yield site.effect(probe, x), y


class _Neighbours:
    """What the other images of a site say of each one, with the class effects integrated out."""

    def __init__(self, embeddings: Tensor, probe: Discriminant) -> None:
        self.centre, self.scale_tril = embeddings.mean(0), probe.scale_tril
        centred = (embeddings - self.centre).T
        whitened = torch.linalg.solve_triangular(self.scale_tril, centred, upper=False).T
        self.left, self.values, self.right = torch.linalg.svd(whitened, full_matrices=False)
        variances = self.values.square() / len(embeddings)
        self.ridge = RIDGE * variances.sum() / len(self.centre) + 1e-9
        self.z = self.left * self.values / (variances + self.ridge).sqrt()

    def opinions(self, beliefs: Tensor) -> Tensor:
        """``z·m - |m|²/2``, where m is a class effect's posterior mean given all other images."""
        totals = self.z.T @ beliefs
        products, own = self.z @ totals, self.z.square().sum(1, keepdim=True) * beliefs
        sizes = beliefs.sum(0) - beliefs + NO_CLASS_EFFECT
        squares = totals.square().sum(0) - beliefs * (2 * products - own)
        return _centred((products - own) / sizes - squares / sizes.square() / 2)

    def linear(self, opinions: Tensor) -> tuple[Tensor, Tensor]:
        """The linear map that comes closest to these opinions, to serve any image of the site.

        The class effects themselves would count each of these images as a witness for itself.
        """
        gain = self.values / (self.values.square() + _SMOOTHING * len(opinions) * self.ridge)
        slopes = self.right.T @ (gain[:, None] * (self.left.T @ opinions))
        weight = torch.linalg.solve_triangular(self.scale_tril.T, slopes, upper=True)
        return weight, opinions.mean(0) - self.centre @ weight


def _weigh(opinions: Tensor, mix: Tensor, trust: Tensor, offset: Tensor) -> Tensor:
    return (opinions * trust.unsqueeze(-2)).sum(-1) + mix.log() + offset


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)
