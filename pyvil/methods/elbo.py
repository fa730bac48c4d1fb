"""The loss of ``Trace_ELBO``, split into named terms for the history."""

import math
from collections import defaultdict
from typing import Any

import pyro.distributions as dist
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from pyvil.methods.learner import Batch
from pyvil.models import Objective

Terms = dict[str, Tensor]


def loss_terms(objective: Objective, batch: Batch, **kwargs: Any) -> Terms:
    """``nll``, each factor, and ``<part>_kl`` for each Bayesian part. Their sum is the loss."""
    guide_trace = trace_guide(objective)
    model_trace = trace_model(objective, guide_trace, batch, **kwargs)
    return observed_terms(model_trace) | kl_terms(objective, guide_trace, model_trace)


def trace_guide(objective: Objective) -> Trace:
    return poutine.trace(objective.guide).get_trace()


def trace_model(objective: Objective, guide_trace: Trace, batch: Batch, **kwargs: Any) -> Trace:
    model = poutine.trace(poutine.replay(objective.model, guide_trace))
    kwargs.setdefault("domain_slices", batch.domain_slices())
    if batch.views is not None:
        kwargs |= {"views": batch.views, "view_weight": batch.view_weight}
    return model.get_trace(batch.inputs, batch.labels, batch.domains, **kwargs)


def observed_terms(trace: Trace) -> Terms:
    terms = {}
    for name, site in prune_subsample_sites(trace).nodes.items():
        if site["type"] == "sample" and site["is_observed"]:
            log_p = site_distribution(trace, name).log_prob(site["value"]).sum()
            terms["nll" if name == "label" else name] = -site["scale"] * log_p
    return terms


def kl_terms(objective: Objective, guide_trace: Trace, model_trace: Trace) -> Terms:
    terms: dict[str, Any] = defaultdict(float)
    for name, part in objective.sites.items():
        site: Any = guide_trace.nodes[name]
        if site["mask"] is not False:
            q, p = site["fn"], site_distribution(model_trace, name)
            terms[f"{part}_kl"] += site["scale"] * _kl(q.base_dist, p.base_dist, site["value"])
    for correction in observed_terms(guide_trace).values():  # for a low-rank guide's entropy
        terms[next(iter(terms))] -= correction
    return dict(terms)


def site_distribution(trace: Trace, name: str) -> Any:
    return trace.nodes[name]["fn"]


def _kl(q: Any, p: Any, draws: Tensor) -> Tensor:
    """``KL(q ‖ p)`` summed over weights and draws, sampling only what has no closed form."""
    if isinstance(q, dist.Delta):
        return -p.log_prob(draws).sum()
    entropy = q.scale.log().sum() + 0.5 * math.log(2 * math.pi * math.e) * draws.numel()
    if not isinstance(p, dist.Normal):
        return -entropy - p.log_prob(draws).sum()
    # Along an axis that the prior's scale is only broadcast over, sum first: it spares a pass.
    scale = p.scale[tuple(slice(None) if stride else slice(1) for stride in p.scale.stride())]
    squares = sum(x.square().sum_to_size(scale.shape) for x in (q.scale, q.loc - p.loc))
    normaliser = (scale * math.sqrt(2 * math.pi)).log().mean() * draws.numel()
    return (squares / (2 * scale.square())).sum() + normaliser - entropy
