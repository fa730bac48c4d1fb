"""The spectrum of the class effects: where a class means something else at each site."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .hierarchy import gaussian_parts
from .summary import Summary

_SIMULATIONS = 99


def unstable_directions(summary: Summary, tolerance: float) -> tuple[Tensor, Tensor]:
    """``(read, write)``, both ``[width, k]``: ``x − x @ read @ write.T`` is x with them shrunk.

    A direction of the class effects counts if it is larger than the largest that noise gives 19
    times in 20. It is then shrunk by ``(τ / (tolerance·m))²``, and at most to nothing, where m is
    the spread of the classes along it and τ the sites' disagreement on that, less what noise gives.
    """
    counts, means = summary.counts.double(), (summary.means - summary.centre).double()
    (sites, classes), width = counts.shape, means.shape[-1]
    freedom = int((counts > 0).sum()) - sites - classes + 1
    if freedom < 1:
        return summary.means.new_zeros(width, 0), summary.means.new_zeros(width, 0)

    # With free shifts and no effects, all that the effects would explain is left over.
    fit = gaussian_parts(counts, means, shift_scale=1e3, effect_scale=1e-6)
    effects = (counts.sqrt()[..., None] * (means - fit.class_mean - fit.shift))[counts > 0]
    variances, axes = (each.flip(-1) for each in torch.linalg.eigh(summary.within.double()))
    spreads = (variances + (width / counts.sum() + 1e-6) * variances.mean() + 1e-12).sqrt()
    whiten, noise = axes / spreads, variances.clamp(min=0) / spreads.square()
    found = _denoised(effects @ whiten, noise)[:freedom]

    generator = torch.Generator().manual_seed(0)
    draws = (torch.randn(freedom, width, generator=generator) for _ in range(_SIMULATIONS))
    chance = torch.stack([_denoised(draw * noise.sqrt(), noise)[0].norm() for draw in draws])
    beyond_chance = found[found.norm(dim=1) > chance.quantile(0.95)]
    _, strength, directions = torch.linalg.svd(beyond_chance, full_matrices=False)
    read = whiten @ directions.T

    along, sizes = fit.class_mean @ read, counts.sum(0)
    signal = sizes @ (along - sizes @ along / sizes.sum()).square()
    excess = (strength.square() - chance.square().mean()) * (1 + (classes - 1) / freedom)
    share = (excess / (tolerance**2 * signal)).clamp(0, 1)
    return read.to(summary.means), (axes * spreads @ directions.T * share).to(summary.means)


def _denoised(effects: Tensor, noise: Tensor) -> Tensor:
    """Their independent rows, largest first, James-Stein shrunk in blocks of 1, 1, 2, 4, ... axes.

    A spurious feature varies within classes too, and so lies along a few leading axes. The noise of
    all the others would otherwise tilt its direction, and leave enough of it for a network to find.
    """
    _, sizes, directions = torch.linalg.svd(effects, full_matrices=False)
    rows = sizes[:, None] * directions
    blocks = one_hot(torch.arange(1, len(noise) + 1).log2().ceil().long()).double()
    kept = 1 - (noise @ blocks) / (rows.square() @ blocks).clamp(min=1e-30)
    return rows * (kept.clamp(min=0) @ blocks.T)
