"""What keeps large sites and many classes quick gives what the plain way does."""

import numpy as np
import pytest
import torch
from helpers import feature_data

import pyvil
from pyvil.analysis import class_shares, herding, ranking
from pyvil.data import copies


@pytest.mark.parametrize(("prevalence", "gap"), [(0.5, 1), (0.25, 4)])
def test_pooled_levels_give_the_intervals_of_the_areas(monkeypatch, prevalence, gap):
    rng = np.random.default_rng(0)
    is_positive, groups = rng.random(4000) < prevalence, np.arange(4000) // 8
    ranked = ranking.Ranking.of(rng.normal(gap * is_positive), is_positive)

    def ends(most):
        monkeypatch.setattr(ranking, "_MOST_LEVELS", most)
        low, high = ranked.bounds(groups)
        return np.quantile(low, 0.025, axis=1), np.quantile(high, 0.975, axis=1)

    exact = ends(10**6)
    np.testing.assert_allclose(ends(300), exact, atol=0.05 * np.subtract(*exact[::-1]).min())


def test_herding_stops_once_it_has_its_picks(monkeypatch):
    embeddings = torch.randn(300, 8, generator=torch.Generator().manual_seed(0))
    is_barred, order = np.arange(300) % 4 > 0, herding.herd(embeddings, 300)
    steps, argmax = [], torch.Tensor.argmax
    monkeypatch.setattr(torch.Tensor, "argmax", lambda x: steps.append(1) or argmax(x))
    assert list(herding.herd(embeddings, 5, is_barred)) == list(order[~is_barred[order]][:5])
    assert len(steps) == np.flatnonzero(~is_barred[order])[4] + 1
    steps.clear()
    monkeypatch.setattr(herding, "_MOST_PASSED", 20)
    assert sorted(herding.herd(embeddings, 5, np.arange(300) > 2)) == [0, 1, 2]
    assert len(steps) <= 23


def test_the_shares_of_many_classes_are_corrected_and_covered():
    rng, classes = np.random.default_rng(0), 60
    rates = 0.7 * np.eye(classes) + 0.3 * np.roll(np.eye(classes), 1, axis=1)
    errors = np.stack([rng.multinomial(100, row) for row in rates])
    truth = np.zeros((12, classes))
    for row in truth:
        row[rng.choice(classes, 3, replace=False)] = 0.6, 0.3, 0.1
    counted = np.stack([rng.multinomial(300, row @ rates) for row in truth])
    shares, low, high = class_shares.corrected_shares(counted, errors)
    np.testing.assert_allclose(shares.sum(1), 1, atol=1e-4)
    assert np.abs(shares - truth).sum() < np.abs(counted / 300 - truth).sum() / 2
    assert ((low <= truth) & (truth <= high))[truth > 0].mean() > 0.88


def test_pooling_idle_classes_changes_the_shares_little(monkeypatch):
    errors = 40 * np.eye(30) + 8 * np.roll(np.eye(30), 1, axis=1)
    counted = np.zeros((1, 30), int)
    counted[0, [3, 4, 20]] = 20, 8, 4
    pooled = class_shares.corrected_shares(counted, errors)
    monkeypatch.setattr(class_shares, "_FEW_CLASSES", 30)
    np.testing.assert_allclose(pooled, class_shares.corrected_shares(counted, errors), atol=0.05)


@pytest.mark.parametrize("earlier_only", [True, False])
def test_copies_among_many_are_found_without_comparing_every_pair(monkeypatch, earlier_only):
    rng = np.random.default_rng(0)
    bits = rng.random((3000, copies.BITS)) < 0.5
    bits[2900:] = bits[:100] ^ (rng.random((100, copies.BITS)) < np.linspace(0, 0.07, 100)[:, None])
    looks = [np.packbits(row).tobytes().hex() for row in bits]
    new, known = (looks, looks) if earlier_only else (looks[1500:], looks[:1500])
    pairs, nearest = [], copies._nearest
    monkeypatch.setattr(copies, "_MOST_COMPARED", 1)
    monkeypatch.setattr(copies, "_BLOCK", 16)
    monkeypatch.setattr(
        copies,
        "_nearest",
        lambda a, b, *rest: pairs.append(len(a) * len(b)) or nearest(a, b, *rest),
    )
    found = copies.find_copies(new, known, None, earlier_only)
    assert found.tolist() == [-1] * (len(new) - 100) + list(range(100))
    assert sum(pairs) < len(new) * len(known) / 2


def test_a_large_batch_is_judged_on_a_sample_and_says_so(monkeypatch):
    run = pyvil.train(feature_data(width=32), "erm", steps=5, temperature="validation")
    monkeypatch.setattr("pyvil.analysis.novelty._MOST_JUDGED", 50)
    with pytest.warns(pyvil.PyvilWarning, match="50 sampled images"):
        run.predict(np.random.default_rng(0).normal(30, 1, (200, 32)))
