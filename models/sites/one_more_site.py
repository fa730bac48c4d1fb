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
from .constants import SitePriors
from .hierarchy import SiteModel, in_order
from .laplace_fit import fit_laplace
from .neighbours import Neighbours
from .survey import Survey, share, survey_site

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
    priors, class_mean = sources.priors, sources.parts.class_mean
    labels = torch.full([len(embeddings)], -1) if labels is None else labels
    given = labels >= 0
    truth = one_hot(labels[given], len(class_mean)).float()
    neighbours = whole = Neighbours(embeddings, sources)
    site = survey_site(
        sources, embeddings, whole.left[:, :_MOST_SPLITS], len(truth), mix is not None
    )
    if len(site.centres) > 1:  # Or the images of one scanner would pass for a class.
        neighbours = Neighbours(embeddings - site.scanner @ site.centres, sources)

    # The further the site lies from the sources, the less their votes say of its mix.
    counts = site.means(votes) / (site.variances + 1 / site.scanner.sum(0))[:, None] + sources.mix
    if not chosen_by_class:
        typical = truth if is_typical is None else truth * is_typical[given, None]
        counts += site.scanner[given].T @ typical
    contrast = priors.contrast * (class_mean - class_mean.mean(0)) + class_mean.mean(0)
    level = _levelling(sources, site) * classify(class_mean.mean(0, keepdim=True))[0]
    firmness = 1 + site.strength * (priors.firmness - 1)

    trust = usual = _usual_trust(sources, site, len(truth))
    beliefs, own = votes.clone(), torch.zeros_like(votes)
    for sweep in range(1, priors.sweeps + 1):
        inferred = site.strength * priors.inferred_labels * site.means(beliefs)
        shares = counts + inferred if mix is None else mix.expand_as(counts) + 1e-4
        shares = shares / shares.sum(1, keepdim=True)
        # A site's mean confounds its shift with its mix: only what the mix leaves is shift.
        shifts, site_mix = site.strength * (site.centres - shares @ contrast), site.weights @ shares
        opinions = torch.stack([classify(embeddings - site.scanner @ shifts) - level, own], -1)
        if len(truth) and sweep % (priors.sweeps // 2) == 0:
            labelled_mix = truth.sum(0) + 0.1 if chosen_by_class else site_mix
            trust = _fitted_trust(
                priors, usual, trust, opinions[given], labelled_mix, labels[given]
            )
        update = (firmness * (opinions @ trust.weights + trust.offset) + site_mix.log()).softmax(1)
        beliefs = (beliefs + update) / 2
        beliefs[given] = truth
        own = neighbours.opinions(beliefs)

    # Scanners lie far apart, so a linear map can give each what its own shift adds.
    shift, (in_sources, in_site) = site.weights @ shifts, trust.weights
    apart = classify(embeddings - site.scanner @ shifts) - classify(embeddings - shift)
    weight, bias = whole.linear(in_site * own + in_sources * (apart - apart.mean(1, keepdim=True)))
    bias += site_mix.log() - in_sources * level
    effect = SiteEffect.of(weight, bias, shift=shift, scale=in_sources, offset=trust.offset)
    if doubt := priors.leftover_distance_doubt * priors.distance_doubt:
        effect.centre.copy_(sources.summary.centre + shift)
        effect.precision.copy_(doubt / sources.summary.variance.sum())
    return SitePosterior(
        effect=effect,
        offset_scale=trust.offset_scale,
        mix=site_mix,
        shift_variance=float(site.weights @ site.variances),
        strength=site.strength,
        doubt=1 + priors.leftover_doubt * (site.unlike - site.strength),
        scanners=len(site.centres),
        ambiguity=site.unlike * site.ambiguity,
    )


class _Trust(NamedTuple):
    """The variables of :func:`trust_model`."""

    #: On the sources' opinion, and on the site's own.
    weights: Tensor
    offset: Tensor
    offset_scale: Tensor


def _usual_trust(sources: SiteModel, site: Survey, labels: int) -> _Trust:
    priors, offset = sources.priors, torch.zeros(len(sources.mix))
    own_share = max(site.strength, share(labels, priors.shift_images), 1e-6)
    own_share *= len(sources.members) ** priors.member_power
    weights = [1 - site.strength * (1 - priors.source_trust), own_share * priors.site_trust]
    # Without labels, the offsets are as unsure as the mean of this many noisy logits.
    scale = (priors.trust_spread**-2 + len(site.scanner)) ** -0.5
    return _Trust(torch.tensor(weights), offset, torch.full_like(offset, scale))


def _fitted_trust(
    priors: SitePriors, usual: _Trust, last: _Trust, opinions: Tensor, mix: Tensor, labels: Tensor
) -> _Trust:
    found = fit_laplace(
        trust_model, opinions, mix.log(), labels, usual.weights, priors.trust_spread
    )
    offset, scale = found["offset"]
    # A few labels can move all the cuts between grades together, but not each by itself.
    offset = in_order(offset[:, None], torch.ones_like(offset), priors.order)[:, 0]
    return _Trust(found["log_trust"][0].exp(), offset, last.offset_scale.minimum(scale))


def _levelling(sources: SiteModel, site: Survey) -> float:
    """For the part of the shift that is removed, and some of the part that is left."""
    priors = sources.priors
    kept = priors.leftover_levelling * share(sources.site_variance, priors.alike)
    return (site.strength + kept * (site.unlike - site.strength)) * priors.levelling
