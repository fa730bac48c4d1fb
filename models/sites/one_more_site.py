"""The posterior of one more site, most of whose labels are unknown.

With the site's shift and class effects integrated out, each image has two opinions of its class:
the sources', once the shift is removed, and that of the site's other images. The unknown labels get
collapsed variational updates (Teh, Newman and Welling, 2006), and any known ones say, through
:func:`trust_model`, how far to trust each opinion. A site may have several scanners, each with a
shift and a mix of its own.
"""

from collections.abc import Callable
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..layers import SiteEffect
from .hierarchy import SiteModel, in_order
from .laplace_fit import fit_laplace
from .scanners import excess_spread, find_scanners

#: Scanners are sought along this many of a site's leading axes.
_MOST_SPLITS = 4


class SitePosterior(NamedTuple):
    """What :func:`infer_site` finds."""

    #: At the posterior mean.
    effect: SiteEffect
    #: The posterior standard deviation of its ``offset``.
    offset_scale: Tensor
    mix: Tensor
    #: The variance of the site's shift, relative to the noise.
    shift_variance: float
    #: From 0, for a site like the sources or of few images, to 1.
    strength: float
    #: What to divide the logits by, for the part of the shift that few images leave in place.
    doubt: float
    scanners: int
    #: The share of the correction that is held back, since the images cannot tell a shift from a
    #: class mix. A few labels would.
    ambiguity: float


def trust_model(
    opinions: Tensor, prior: Tensor, labels: Tensor, usual_trust: Tensor, spread: float = 0.5
) -> None:
    """A site's labels, given ``opinions [images, classes, kinds]`` and the ``prior`` logits."""
    log_trust = pyro.sample("log_trust", dist.Normal(usual_trust.log(), spread).to_event(1))
    offset = pyro.sample("offset", dist.Normal(torch.zeros_like(prior), spread).to_event(1))
    with pyro.plate("labelled", len(labels)):
        logits = opinions @ log_trust.exp() + prior + offset
        pyro.sample("label", dist.Categorical(logits=logits), obs=labels)


@torch.no_grad()
def infer_site(
    sources: SiteModel,
    classify: Callable[[Tensor], Tensor],
    embeddings: Tensor,
    votes: Tensor,
    labels: Tensor | None = None,
    mix: Tensor | None = None,
    is_typical: Tensor | None = None,
    chosen_by_class: bool = False,
) -> SitePosterior:
    """Fit one more site to its images.

    :param classify: from embeddings to each class's log-likelihood, calibrated at the sources.
    :param votes: each image's probabilities before adapting.
    :param labels: class indices, with -1 for an image that has no label.
    :param mix: the share of each class at the site, if it is known.
    :param is_typical: the images whose labels are evidence of that mix; by default, all.
    :param chosen_by_class: whether examples of some class were sought out. As in a case-control
        study, the labels then have a mix of their own, and say nothing of the site's.
    """
    priors, class_mean, size = sources.priors, sources.parts.class_mean, len(embeddings)
    labels = torch.full([size], -1) if labels is None else labels
    given = labels >= 0
    truth = one_hot(labels[given], len(class_mean)).float()
    neighbours = whole = _Neighbours(embeddings, sources)
    scanner, is_in_doubt = find_scanners(sources, embeddings, whole.left[:, :_MOST_SPLITS])
    sizes, groups = scanner.sum(0), [embeddings[rows > 0] for rows in scanner.T]
    mean_by_scanner, weights = (scanner / sizes).T, sizes / size
    centres = mean_by_scanner @ embeddings
    if len(groups) > 1:  # Or the images of one scanner would pass for a class.
        neighbours = _Neighbours(embeddings - scanner @ centres, sources)

    variances = sizes.new_tensor([_shift_variance(sources, each) for each in groups])
    variance = float(weights @ variances)
    unlike = share(variance, priors.alike)
    spread = excess_spread(sources, embeddings - scanner @ centres)
    spread = max(spread - _spread_of_a_skewed_site(sources), 0.0)
    may_be_one_class = mix is None and spread < priors.mixed_spread
    ambiguity = 1 - spread / priors.mixed_spread if may_be_one_class else 0.0
    ambiguity = max(ambiguity, is_in_doubt) * (1 - share(len(truth), priors.settling_labels))
    strength = share(size, priors.shift_images) * unlike * (1 - ambiguity)
    # The further the site lies from the sources, the less their votes say of its mix.
    counts = mean_by_scanner @ votes / (variances + 1 / sizes)[:, None]
    typical = truth if is_typical is None else truth * is_typical[given, None]
    counts += sources.mix + scanner[given].T @ typical * (not chosen_by_class)
    contrast = priors.contrast * (class_mean - class_mean.mean(0)) + class_mean.mean(0)
    kept = priors.leftover_levelling * share(sources.site_variance, priors.alike)
    levelling = (strength + kept * (unlike - strength)) * priors.levelling
    level = levelling * classify(class_mean.mean(0, keepdim=True))[0]

    own_share = max(strength, share(len(truth), priors.shift_images), 1e-6)
    own_share *= len(sources.members) ** priors.member_power
    usual = torch.tensor([1 - strength * (1 - priors.source_trust), own_share * priors.site_trust])
    trust, offset = usual, torch.zeros(len(class_mean))
    # Without labels, the offsets are as unsure as the mean of this many noisy logits.
    offset_scale = torch.full_like(offset, (priors.trust_spread**-2 + size) ** -0.5)
    beliefs, own = votes.clone(), torch.zeros_like(votes)
    for sweep in range(1, priors.sweeps + 1):
        shares = counts + strength * priors.inferred_labels * mean_by_scanner @ beliefs
        shares = shares if mix is None else mix.expand_as(shares) + 1e-4
        shares = shares / shares.sum(1, keepdim=True)
        # A site's mean confounds its shift with its mix: only what the mix leaves is shift.
        shifts, site_mix = strength * (centres - shares @ contrast), weights @ shares
        opinions = torch.stack([classify(embeddings - scanner @ shifts) - level, own], -1)
        if len(truth) and sweep % (priors.sweeps // 2) == 0:
            labelled_mix = truth.sum(0) + 0.1 if chosen_by_class else site_mix
            known = opinions[given], labelled_mix.log(), labels[given]
            found = fit_laplace(trust_model, *known, usual, priors.trust_spread)
            trust, (offset, known_scale) = found["log_trust"][0].exp(), found["offset"]
            offset_scale = offset_scale.minimum(known_scale)
            # A few labels can move all the cuts between grades together, but not each by itself.
            offset = in_order(offset[:, None], torch.ones_like(offset), priors.order)[:, 0]
        firmness = 1 + strength * (priors.firmness - 1)
        update = (firmness * (opinions @ trust + offset) + site_mix.log()).softmax(1)
        beliefs = (beliefs + update) / 2
        beliefs[given] = truth
        own = neighbours.opinions(beliefs)

    # Scanners lie far apart, so a linear map can give each what its own shift adds.
    shift = weights @ shifts
    apart = classify(embeddings - scanner @ shifts) - classify(embeddings - shift)
    weight, bias = whole.linear(trust[1] * own + trust[0] * (apart - apart.mean(1, keepdim=True)))
    bias += site_mix.log() - trust[0] * level
    effect = SiteEffect.of(weight, bias, shift=shift, scale=trust[0], offset=offset)
    doubt = 1 + priors.leftover_doubt * (unlike - strength)
    findings = variance, strength, doubt, len(groups), unlike * ambiguity
    return SitePosterior(effect, offset_scale, site_mix, *findings)


def _shift_variance(sources: SiteModel, embeddings: Tensor) -> float:
    """What no mix of the classes explains of the site's mean, less what chance gives."""
    away = embeddings.mean(0) - sources.mix @ sources.parts.class_mean
    within, axes = sources.summary.within, sources.class_axes
    noise = within.trace() - (axes @ within @ axes.T).trace() + 1e-12
    return max(
        ((away - axes @ away @ axes).square().sum() / noise).item() - 1 / len(embeddings), 0.0
    )


def _spread_of_a_skewed_site(sources: SiteModel) -> float:
    """The excess spread that a few images of other classes would add to those of one.

    Sources that differ show that a site may blur its classes, and then a low spread says nothing.
    """
    (weight, noise), mix, priors = sources.usual_logits, sources.mix, sources.priors
    logits = (sources.parts.class_mean - mix @ sources.parts.class_mean) @ weight.T
    usual = (mix @ logits.square().sum(1) / noise).item()
    return priors.skewed_spread * usual * (1 - share(sources.site_variance, priors.alike))


def share(amount: float, half: float) -> float:
    """Rises from 0 to 1 with ``amount``, and is a half at ``half``."""
    return amount**2 / (amount**2 + half**2)


class _Neighbours:
    """What the other images of a site say of each one, with the class effects integrated out."""

    def __init__(self, embeddings: Tensor, sources: SiteModel) -> None:
        self.centre, self.root = embeddings.mean(0), sources.noise_root
        self.priors = priors = sources.priors
        whitened = torch.linalg.solve_triangular(
            self.root, (embeddings - self.centre).T, upper=False
        )
        self.left, self.values, self.right = torch.linalg.svd(whitened.T, full_matrices=False)
        variances = self.values.square() / len(embeddings)
        self.ridge = priors.site_ridge * variances.sum() / len(self.centre) + 1e-9
        self.z = self.left * self.values / (variances + self.ridge).sqrt()

    def opinions(self, beliefs: Tensor) -> Tensor:
        """``z·m − |m|²/2``, where m is a class effect's posterior mean given all other images."""
        totals = self.z.T @ beliefs
        products, own = self.z @ totals, self.z.square().sum(1, keepdim=True) * beliefs
        sizes = beliefs.sum(0) - beliefs + self.priors.effect_images
        squares = totals.square().sum(0) - beliefs * (2 * products - own)
        logits = (products - own) / sizes - squares / sizes.square() / 2
        usual = logits.mean(0)  # Among grades, an image's opinion is one score.
        if order := self.priors.order:
            logits = usual + in_order((logits - usual).T, torch.ones_like(usual), order).T
        return logits - logits.mean(1, keepdim=True)

    def linear(self, opinions: Tensor) -> tuple[Tensor, Tensor]:
        """The linear map that comes closest to these opinions, to serve any image of the site.

        The class effects themselves would count each of these images as a witness for itself.
        """
        smoothing = self.priors.smoothing * len(opinions) * self.ridge
        gain = self.values / (self.values.square() + smoothing)
        slopes = self.right.T @ (gain[:, None] * (self.left.T @ opinions))
        weight = torch.linalg.solve_triangular(self.root.T, slopes, upper=True).T
        return weight, opinions.mean(0) - weight @ self.centre
