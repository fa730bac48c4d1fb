"""The loss of ``Trace_ELBO``, split into named terms for the history."""

import math
from collections import defaultdict
from typing import Any

import pyro.distributions as dist
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyvil.methods.learner import Batch
from pyvil.models import Objective

Terms = dict[str, Tensor]


def trace_guide(objective: Objective) -> Trace:
    return poutine.trace(objective.guide).get_trace()


def trace_model(objective: Objective, guide_trace: Trace, batch: Batch, **kwargs: Any) -> Trace:
    model = poutine.replay(objective.model, guide_trace)
    return poutine.trace(model).get_trace(batch.inputs, batch.labels, batch.domains, **kwargs)


def loss_terms(objective: Objective, batch: Batch, **kwargs: Any) -> Terms:
    """``nll``, each factor, and ``<part>_kl`` for each Bayesian part. Their sum is the loss."""
    guide_trace = trace_guide(objective)
    model_trace = trace_model(objective, guide_trace, batch, **kwargs)
    terms = {
        "nll" if name == "label" else name: -site["scale"]
        * site["fn"].log_prob(site["value"]).sum()
        for name, site in _sample_sites(model_trace)
        if site["is_observed"]
    }
    return terms | kl_terms(objective, guide_trace, model_trace)


def kl_terms(objective: Objective, guide_trace: Trace, model_trace: Trace) -> Terms:
    terms: dict[str, Any] = defaultdict(float)
    for name, site in _sample_sites(guide_trace):
        if site["mask"] is not False:
            q, p = site["fn"].base_dist, site_distribution(model_trace, name).base_dist
            terms[f"{objective.sites[name]}_kl"] += site["scale"] * _kl(q, p, site["value"])
    return dict(terms)


def site_distribution(trace: Trace, name: str) -> Any:
    return trace.nodes[name]["fn"]


def _kl(q: Any, p: Any, draws: Tensor) -> Tensor:
    """``KL(q ‖ p)`` summed over weights, sampling only what has no closed form."""
    entropy = q.scale.log().sum() + 0.5 * math.log(2 * math.pi * math.e) * draws.numel()
    if not isinstance(p, dist.Normal):
        return -entropy - p.log_prob(draws).sum()
    # These priors have one scale for a whole site.
    scale = p.scale[(0,) * p.scale.dim()]
    squares = q.scale.square().sum() + (q.loc - p.loc).square().sum()
    return (
        squares / (2 * scale**2) + (scale * math.sqrt(2 * math.pi)).log() * draws.numel() - entropy
    )


def _sample_sites(trace: Trace) -> list[tuple[str, Any]]:
    sites = trace.nodes.items()
    return [
        (n, site) for n, site in sites if site["type"] == "sample" and not site_is_subsample(site)
    ]
