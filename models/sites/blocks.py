"""Linear algebra on a committee's covariances, which have a block for each member."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def blocks(matrix: Tensor, members: Sequence[int]) -> list[Tensor]:
    """Its diagonal blocks of these widths."""
    widths = list(members)
    return [rows.split(widths, 1)[index] for index, rows in enumerate(matrix.split(widths))]


def blockwise(
    function: Callable[[Tensor], Tensor], matrix: Tensor, members: Sequence[int]
) -> Tensor:
    """The block-diagonal matrix of a function of each block."""
    return torch.block_diag(*map(function, blocks(matrix, members)))


def solve(covariance: Tensor, columns: Tensor, members: Sequence[int]) -> Tensor:
    """``covariance⁻¹ @ columns``, in double precision, reading only the blocks."""
    roots = (torch.linalg.cholesky(block.double()) for block in blocks(covariance, members))
    parts = map(torch.cholesky_solve, columns.double().split(list(members)), roots)
    return torch.cat(list(parts)).to(columns)
