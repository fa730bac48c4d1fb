"""From one guide per domain to one invariant guide (PTG §3.2 and §3.4)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from .autonormal import gaussian_of
from .gaussian import Gaussian
from .mean_field import GaussianGuide, PointGuide, guide_for


@torch.no_grad()
def aggregate(
    guides: Sequence[Any] | Mapping[str, Any], *, out: GaussianGuide | None = None
) -> GaussianGuide:
    """The Gaussian with the mean and variance of the guides' equal mixture (Eq. 5 and 24).

    That is ``loc = mean(locᵢ)`` and ``scale² = mean(scaleᵢ²) + var(locᵢ)``, on the guides' device.
    Low-rank guides keep their correlations. ``out`` is overwritten in place and returned.

    >>> aggregate([PointGuide({"w": torch.tensor(w)}) for w in (1.0, 5.0)]).median()
    {'w': tensor(3.)}
    """
    guides = list(guides.values() if isinstance(guides, Mapping) else guides)
    parts = [gaussian_of(guide) for guide in guides]
    _check_alike([part.loc for part in parts] + ([] if out is None else [out.median()]))
    _check_separate([guide for guide in guides if isinstance(guide, AutoGuide)])
    moments, merged = [part.moments() for part in parts], Gaussian({})
    for name in parts[0].loc:
        locs, scales = zip(*(each[name] for each in moments))
        loc, between = _mean_and_variance(locs)
        variance = _mean([scale.square() for scale in scales]) + between
        factors = [part.factor[name] for part in parts if name in part.factor]
        factor: Tensor | None
        if factors and out is None:
            factor = merged.factor[name] = torch.cat(factors, -1) / len(parts) ** 0.5
        elif factors and out is not None and hasattr(out.site(name), "factor"):
            # Its rank is fixed, so what the mean factor misses goes into the scale.
            factor = out.site(name).factor.copy_(_mean(factors))
        else:
            factor = None
        if factor is not None:
            variance = (variance - factor.square().sum(-1)).maximum(1e-6 * variance)
        scale = variance.clamp_(min=1e-30).sqrt_()
        if out is None:
            merged.loc[name], merged.scale[name] = loc, scale
        else:
            out.assign(name, loc, scale)
    return guide_for(merged) if out is None else out


@torch.no_grad()
def aggregate_points(
    guides: Sequence[PointGuide], beta: float = 0.1
) -> tuple[dict[str, Tensor], Tensor]:
    """PTG-Lite: the mean (Eq. 7), zero wherever ``std > beta·|mean|``; and the share so dropped."""
    weights = [guide.weights() for guide in guides]
    _check_alike(weights)
    merged, dropped = {}, []
    for name in weights[0]:
        mean, variance = _mean_and_variance([each[name] for each in weights])
        specific = variance.sqrt() / mean.abs() > beta
        merged[name] = mean.masked_fill(specific, 0.0)
        dropped.append(specific.sum())
    return merged, torch.stack(dropped).sum() / sum(w.numel() for w in merged.values())


def _mean(values: Sequence[Tensor]) -> Tensor:
    return sum(values[1:], values[0]) / len(values)


def _mean_and_variance(values: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    # Two passes: in float32, mean(x²) − mean(x)² is often negative.
    mean = _mean(values)
    return mean, _mean([(value - mean).square() for value in values])


def _check_alike(guides: Sequence[Mapping[str, Tensor]]) -> None:
    if not guides:
        raise ValueError("there are no guides to aggregate")
    first, *others = ({(n, tuple(w.shape), str(w.device)) for n, w in g.items()} for g in guides)
    for other in others:
        if other != first:
            raise ValueError(f"the guides' sites differ: {sorted(first ^ other)[:4]}")


def _check_separate(guides: Sequence[AutoGuide]) -> None:
    distinct = set(guides)
    if len({next(guide.parameters()).data_ptr() for guide in distinct}) < len(distinct):
        raise ValueError(
            "these autoguides share their parameters through the param store: train each "
            "inside `with pyro.get_param_store().scope():`, or wrap it in AutoGuideAdapter"
        )
