import numpy as np
import pytest
import torch
from scipy import stats

from pyvil.analysis import (
    Prediction,
    bootstrap_intervals,
    certified_referral,
    class_thresholds,
    sensitivity_threshold,
    share_interval,
)
from pyvil.analysis.guarantees import labels_short, one_per_group, tightest_referral
from pyvil.analysis.herding import herd, picked_length


def calibrated(rng, size):
    """Confidence is uniform from 0.5 to 1, so above t the error rate is (1 - t) / 2."""
    sure = rng.uniform(0.5, 1, size)
    return np.c_[sure, 1 - sure], (rng.random(size) > sure).astype(int)


def test_the_certified_limit_holds():
    rng = np.random.default_rng(0)
    samples = [calibrated(rng, 600) for _ in range(200)]
    certified = np.array([certified_referral(*sample, 0.15, 0.9) for sample in samples])
    assert (certified < 0.7).mean() <= 0.1
    assert np.median(certified) < 0.85


def test_45_flawless_images_are_the_fewest_that_certify_5_per_cent():
    probs = calibrated(np.random.default_rng(0), 45)[0]
    assert certified_referral(probs, np.zeros(45, int), 0.05) == 0
    assert certified_referral(probs[1:], np.zeros(44, int), 0.05) > 1


@pytest.mark.parametrize("size", [22, 60, 300])
def test_the_sensitivity_threshold_is_the_highest_order_statistic_that_is_safe(size):
    rank = sensitivity_threshold(np.arange(1, size + 1), 0.9, 0.9)
    # The share of positives below the k-th of n is Beta(k, n + 1 - k).
    assert (
        stats.beta.sf(0.1, rank, size + 1 - rank) <= 0.1 < stats.beta.sf(0.1, rank + 1, size - rank)
    )
    assert sensitivity_threshold(np.ones(21), 0.9, 0.9) == 0


def test_sets_by_class_cover_a_rare_class():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        labels = (np.arange(300) < 19).astype(int)
        rare = np.where(labels, rng.uniform(0, 0.5, 300), rng.uniform(0, 0.1, 300))
        covered.append(1 - 2 * class_thresholds(np.c_[1 - rare, rare], labels, 0.9)[1])
    assert np.mean(covered) == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize("right", [0, 37, 50])
def test_without_groups_the_interval_is_scipys_exact_one(right):
    wanted = stats.binomtest(right, 50).proportion_ci()
    assert share_interval(np.arange(50) < right, [""] * 50) == pytest.approx(tuple(wanted))


def test_intervals_hold_when_a_patients_images_agree():
    rng, groups, held = np.random.default_rng(0), np.repeat(np.arange(12), 10).astype(str), []
    for _ in range(300):
        hits = rng.random(120) < np.repeat(rng.beta(0.7, 0.3, 12), 10)
        held.append(
            [low <= 0.7 <= high for low, high in (share_interval(hits, g) for g in (groups, None))]
        )
    grouped, naive = np.mean(held, 0)
    assert grouped > 0.93 > 0.8 > naive
    probs, labels = np.tile([0.8, 0.2], (120, 1)), (~hits).astype(int)
    wide, narrow = (bootstrap_intervals(probs, labels, 0.95, 200, 0, g) for g in (groups, None))
    assert np.ptp(wide["brier"]) > 1.5 * np.ptp(narrow["brier"])


@pytest.mark.parametrize("patients", [3, 5, 10, 20])
@pytest.mark.parametrize("uneven", [False, True])
def test_the_interval_holds_for_a_few_patients_of_whom_some_are_hard(patients, uneven):
    rng, found = np.random.default_rng(0), []
    for _ in range(200):
        sizes = rng.geometric(1 / 50, patients) if uneven else 50
        skill = np.repeat(np.where(rng.random(patients) < 0.15, 0.3, 0.99), sizes)
        groups = np.repeat(np.arange(patients), sizes).astype(str)
        found.append(share_interval(rng.random(len(skill)) < skill, groups))
    low, high = np.transpose(found)
    assert np.mean((low > 0.8865) | (high < 0.8865)) <= 0.05
    assert np.mean(low >= 0.9) <= 0.025


def test_patients_whose_images_all_agree_are_worth_one_image_each():
    wanted = stats.binomtest(17, 20).proportion_ci()
    groups = np.repeat(np.arange(20), 5)
    assert share_interval(groups < 17, groups.astype(str)) == pytest.approx(tuple(wanted), abs=0.01)


@pytest.mark.parametrize("size", [30, 100])
def test_the_tightest_limit_holds_although_the_labels_chose_it(size):
    rng = np.random.default_rng(0)
    samples = [calibrated(rng, size) for _ in range(300)]
    limit, threshold = np.transpose(
        [tightest_referral(probs.max(1), probs.argmax(1) != labels) for probs, labels in samples]
    )
    assert np.mean((1 - threshold.clip(min=0.5)) / 2 > limit) <= 0.1
    assert np.median(limit) < 0.4


@pytest.mark.parametrize(("errors", "kept"), [(0, 15), (2, 30)])
def test_the_labels_that_are_short_are_just_enough(errors, kept):
    total = kept + labels_short(errors, kept, 0.05, 0.9)
    assert stats.binom.cdf(errors, total, 0.05) <= 0.1 < stats.binom.cdf(errors, total - 1, 0.05)


def test_one_image_stands_for_each_group():
    groups = np.array(["a", "", "a", "b", "", "b"], dtype=object)
    assert sorted(groups[one_per_group(groups)]) == ["", "", "a", "b"]


def test_herding_is_nested_and_visits_clusters_in_proportion():
    cluster = torch.tensor([0] * 120 + [1] * 60 + [2] * 20)
    points = 5 * torch.eye(8)[cluster] + torch.randn(200, 8) / 2
    order = herd(points, 20)
    assert list(order[:7]) == list(herd(points, 7))
    assert (cluster[order].bincount() - torch.tensor([12, 6, 2])).abs().max() <= 1
    assert sorted(herd(points, 500)) == list(range(200))


def test_picks_are_told_from_random_labels_even_among_them():
    rng = np.random.default_rng(0)
    for _ in range(100):
        labelled = rng.permutation(300) < 100
        assert picked_length(labelled[:200], 100, 300) == 0
    labelled[:30], labelled[[4, 30, 31]] = True, False  # One pick could not be labelled.
    assert 30 <= picked_length(labelled[:200], labelled.sum(), 300) < 45
    assert picked_length(np.ones(30, bool), 300, 300) == 0


def test_a_few_images_that_are_all_right_do_not_prove_perfection():
    metrics = Prediction.from_probabilities([[0.9, 0.1]] * 9, [0] * 9).metrics(intervals=True)
    assert metrics["intervals"]["accuracy"] == pytest.approx([0.025 ** (1 / 9), 1])


def test_tied_confidences_do_not_refer_every_image():
    assert certified_referral([[1.0, 0.0]] * 75, [0] * 75, 0.05) == 0


def test_one_group_gives_no_interval_rather_than_one_of_no_width():
    rng = np.random.default_rng(0)
    probs, labels = rng.dirichlet([1, 1], 50), rng.integers(2, size=50)
    assert bootstrap_intervals(probs, labels, groups=["one"] * 50) == {}
