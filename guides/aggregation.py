"""From one guide per domain to one invariant guide (PTG §3.2 and §3.4)."""

from collections.abc import Mapping, Sequence

import torch
from pyro.infer.autoguide import AutoNormal
from torch import Tensor

from .autonormal import AutoNormalAdapter, autonormal_moments
from .mean_field import MeanFieldGuide, Moments, PointGuide

Guide = MeanFieldGuide | AutoNormalAdapter | AutoNormal


@torch.no_grad()
def aggregate(
    guides: Sequence[Guide] | Mapping[str, Guide], *, out: MeanFieldGuide | None = None
) -> MeanFieldGuide:
    """The Gaussian with the mean and variance of the guides' equal mixture (Eq. 5 and 24)::

        loc = mean(locᵢ)        scale² = mean(scaleᵢ²) + var(locᵢ)

    It is computed on the guides' device. ``out`` is overwritten in place and returned.
    """
    guides = list(guides.values() if isinstance(guides, Mapping) else guides)
    moments = [_moments(guide) for guide in guides]
    _check_alike([{name: loc for name, (loc, _) in each.items()} for each in moments])
    _check_separate([guide for guide in guides if isinstance(guide, AutoNormal)])
    if out is None:
        out = MeanFieldGuide(moments[0])
    _check_alike([out.median(), {name: loc for name, (loc, _) in moments[0].items()}])
    for name in out.sites:
        locs, scales = zip(*(each[name] for each in moments))
        loc, between = _mean_and_variance(locs)
        within = _mean([scale.square() for scale in scales])
        out.assign(name, loc, (within + between).sqrt())
    return out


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


def _moments(guide: Guide) -> Moments:
    if isinstance(guide, AutoNormal):
        return autonormal_moments(guide)
    if isinstance(guide, MeanFieldGuide | AutoNormalAdapter):
        return guide.moments()
    raise TypeError(f"cannot aggregate a {type(guide).__name__}: use MeanFieldGuide or AutoNormal")


def _check_alike(guides: Sequence[Mapping[str, Tensor]]) -> None:
    if not guides:
        raise ValueError("there are no guides to aggregate")
    first, *others = ({(n, tuple(w.shape), str(w.device)) for n, w in g.items()} for g in guides)
    for other in others:
        if other != first:
            raise ValueError(f"the guides' sites differ: {sorted(first ^ other)[:4]}")


def _check_separate(guides: Sequence[AutoNormal]) -> None:
    distinct = set(guides)
    if len({next(guide.parameters()).data_ptr() for guide in distinct}) < len(distinct):
        raise ValueError(
            "these AutoNormals share their parameters through the param store: train each "
            "inside `with pyro.get_param_store().scope():`, or wrap it in AutoNormalAdapter"
        )
