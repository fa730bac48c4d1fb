"""The covariance that the default head learns to ignore."""

import numpy as np
import pandas as pd
import pytest
import torch

from pyvil.models.nuisance import VIEW_WEIGHTS, Variation, choose_weights


def test_the_scatters_weigh_every_class_of_every_domain_alike():
    rng = np.random.default_rng(0)
    labels, domains = rng.choice([0, 2, 5], 200, p=[0.6, 0.3, 0.1]), rng.integers(3, size=200)
    labels[(domains == 0) & (labels == 5)] = 0  # A domain may lack a class.
    x = rng.normal(size=(200, 3)) + labels[:, None] * (1 + domains[:, None])
    cells = pd.DataFrame(x).groupby([labels, domains])
    offsets = cells.mean() - cells.mean().groupby(level=0).transform("mean")

    variation = Variation.of(torch.tensor(x).float(), torch.tensor(labels), torch.tensor(domains))
    within, _, between, _ = variation.scatters(torch.zeros(1, 3))
    expected = np.mean([np.cov(rows.T, ddof=0) for _, rows in cells], 0)
    np.testing.assert_allclose(within, expected, atol=1e-4)
    np.testing.assert_allclose(between, offsets.T @ offsets / 8, atol=1e-4)


@pytest.mark.parametrize(("moved", "weights"), [(1, VIEW_WEIGHTS[-1:]), (0, VIEW_WEIGHTS[:2])])
def test_views_count_if_they_move_what_sites_move_and_little_if_they_erase_the_class(
    moved, weights
):
    labels, domains = torch.arange(600) % 2, torch.arange(600) // 200
    x = 0.5 * torch.randn(600, 4)
    x[:, :2] += 2 * labels[:, None] - 1  # Both tell the class, but sites shift the second.
    x[:, 1] += torch.tensor([-2.0, 0, 2])[domains]
    shifts = torch.randn(100, 1) * torch.eye(4)[moved]
    assert choose_weights(x, labels, domains, shifts, between=False).views in weights
