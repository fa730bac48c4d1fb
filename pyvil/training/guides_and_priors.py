"""A user's own guide and prior, as settings and values that a run can store."""

from collections.abc import Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import (
    AutoDelta,
    AutoDiagonalNormal,
    AutoLowRankMultivariateNormal,
    AutoNormal,
)
from torch import Tensor

from pyvil.errors import PyvilError, unknown
from pyvil.files import fingerprint
from pyvil.guides import MeanFieldGuide, PointGuide, gaussian_of
from pyvil.methods.learner import tensor_digest
from pyvil.models import Classifier, ScaleMixturePrior
from pyvil.models.priors import FamilyPrior
from pyvil.training.isolation import isolated

#: A low-rank autoguide's default rank is the square root of this.
_PROBE_SIZE = 256


def guide_settings(family: Any) -> dict[str, Any]:
    """Of an autoguide's class, or a ``functools.partial`` of one, found by trying it out."""
    if isinstance(family, str) or family in (MeanFieldGuide, PointGuide):
        return {"guide": {MeanFieldGuide: "mean-field", PointGuide: "point"}.get(family, family)}

    def probe(*args: Any) -> None:
        pyro.sample("w", dist.Normal(torch.zeros(_PROBE_SIZE), 1).to_event(1))

    try:
        if isinstance(family, torch.nn.Module):
            raise TypeError("it is already a guide of some model; pyvil.from_pyro takes those")
        kind, keywords = getattr(family, "func", family), getattr(family, "keywords", {})
        if kind not in (AutoNormal, AutoDiagonalNormal, AutoDelta, AutoLowRankMultivariateNormal):
            raise TypeError(
                "pyvil trains its own guide of a stock family, and would ignore this one's code. "
                "Train it with SVI, and hand the result to pyvil.from_pyro"
            )
        if unused := sorted(keywords.keys() - {"rank", "init_scale"}):
            raise TypeError(f"its argument {unused[0]} would be ignored")
        with isolated():
            q = gaussian_of(family(probe), None)
    except (TypeError, ValueError) as error:
        raise PyvilError(
            f"cannot use that guide: {error}. Pass AutoNormal, AutoDelta or "
            "AutoLowRankMultivariateNormal, or a functools.partial of one."
        ) from error
    settings: dict[str, Any] = {"guide": "mean-field" if q.scale else "point"}
    if q.factor:
        settings = {"guide": "low-rank", "guide_rank": q.factor["w"].shape[1]}
    return settings | {name: value for name, value in keywords.items() if name == "init_scale"}


def head_priors(prior: Any, model: Classifier) -> dict[str, Any]:
    """A prior for the head's weights, or a dict of them by layer or site, as one for each site."""
    names = model.layer_weights("extra", "features", "classifier")
    priors: dict[str, Any] = {}
    given = prior if isinstance(prior, Mapping) else dict.fromkeys(names, prior)
    for key, each in sorted(given.items()):  # A site sorts after its layer, and so overrides it.
        if not (sites := [name for name in names if f"{name}.".startswith(f"{key}.")]):
            raise unknown("site", key, names)
        if getattr(each, "centred", False):
            raise PyvilError(
                "there are no trained weights to centre that prior on: see moped_prior"
            )
        priors |= {site: storable(each, site, model.get_parameter(site)) for site in sites}
    return priors


def storable(prior: Any, site: str, weight: Tensor) -> Any:
    try:
        return prior if isinstance(prior, ScaleMixturePrior) else FamilyPrior.of(prior, weight)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise PyvilError(
            f"that prior does not suit {site}, of shape {tuple(weight.shape)}: {error}. Pass a "
            "distribution, a function from a centre to one, or a dict of them by site."
        ) from error


def prior_digest(priors: Mapping[str, Any]) -> str:
    return fingerprint(
        {
            site: [p.family, tensor_digest(p.parameters)] if isinstance(p, FamilyPrior) else repr(p)
            for site, p in priors.items()
        }
    )
