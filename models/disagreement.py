"""The directions in which a class means something else from one domain to the next."""

import torch
from torch import Tensor

#: Added to the noise's covariance, as a share of its mean variance times features / images.
_RIDGE = 1.0


def unstable_directions(
    features: Tensor, labels: Tensor, domains: Tensor, tolerance: float, permutations: int = 99
) -> tuple[Tensor, Tensor]:
    """``(read, write)``, both ``[width, k]``: ``x − x @ read @ write.T`` is x with them shrunk.

    Each domain has a Gaussian posterior over its class means. Their mixture's covariance has a
    low-rank part, the class-by-domain interaction, here weighed by those posteriors' precision. A
    direction of it counts if it is larger than the largest that shuffled domains give 19 times in
    20. It is then shrunk by ``(τ / (tolerance·m))²``, and at most to nothing, where m is the spread
    of the classes along it and τ that spread's disagreement, less what chance gives.
    """
    x = features.double()
    classes, cells = int(labels.max()) + 1, (int(domains.max()) + 1) * (int(labels.max()) + 1)
    cell = domains * classes + labels
    sizes = cell.bincount(minlength=cells).double()

    def cell_means(x: Tensor, cell: Tensor) -> Tensor:
        return x.new_zeros(cells, x.shape[1]).index_add_(0, cell, x) / sizes.clamp(min=1)[:, None]

    # Least squares with main effects of class and domain; what is left is their interaction.
    index, weight = torch.arange(cells), sizes.sqrt()[:, None]
    one_hot = torch.nn.functional.one_hot
    design = weight * torch.cat([one_hot(index % classes), one_hot(index // classes)], 1)
    residual = (torch.eye(cells) - design @ design.pinverse(1e-10)) * weight.T
    freedom = int((sizes > 0).sum() - torch.linalg.matrix_rank(design))
    if freedom < 1:
        return features.new_zeros(x.shape[1], 0), features.new_zeros(x.shape[1], 0)

    means = cell_means(x, cell)
    noise = x - means[cell]
    covariance = noise.T @ noise / len(x)
    ridge = (_RIDGE * x.shape[1] / len(x) + 1e-6) * covariance.diagonal().mean()
    variances, axes = (each.flip(-1) for each in torch.linalg.eigh(covariance))
    spreads = (variances + ridge + 1e-12).sqrt()
    whiten, root = axes / spreads, axes * spreads
    chance = variances / spreads.square()
    found = _contrasts(residual @ means @ whiten, chance)[:freedom]

    white, generator = noise @ whiten, torch.Generator().manual_seed(0)
    shuffles = (cell[torch.randperm(len(x), generator=generator)] for _ in range(permutations))
    null = torch.stack(
        [_contrasts(residual @ cell_means(white, s), chance)[0].norm() for s in shuffles]
    )
    beyond_chance = found[found.norm(dim=1) > null.quantile(0.95)]
    _, strength, directions = torch.linalg.svd(beyond_chance, full_matrices=False)
    read = whiten @ directions.T

    along, by_domain = x @ read, torch.nn.functional.one_hot(domains).double()
    along = along - by_domain @ (by_domain.T @ along / by_domain.sum(0)[:, None])
    by_class = one_hot(labels).double()
    signal = ((by_class.T @ along).square() / by_class.sum(0)[:, None]).sum(0)
    excess = (strength.square() - null.square().mean()) * (1 + (classes - 1) / freedom)
    share = (excess / (tolerance**2 * signal)).clamp(0, 1)
    return read.to(features), (root @ directions.T * share).to(features)


def _contrasts(interaction: Tensor, chance: Tensor) -> Tensor:
    """Its independent rows, largest first, each James-Stein shrunk in blocks of 1, 1, 2, 4, ... axes.

    A spurious feature varies within classes too, and so lies along a few leading axes. The noise of
    all the others would otherwise tilt its direction, and leave enough of it for a network to find.
    """
    rows = torch.linalg.eigh(interaction @ interaction.T).eigenvectors.flip(1).T @ interaction
    blocks = torch.nn.functional.one_hot(
        torch.arange(1, len(chance) + 1).log2().ceil().long()
    ).double()
    kept = 1 - (chance @ blocks) / (rows.square() @ blocks).clamp(min=1e-30)
    return rows * (kept.clamp(min=0) @ blocks.T)
