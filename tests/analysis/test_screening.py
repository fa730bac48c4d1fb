"""Each class against the rest, paired differences and class shares, against oracles."""

import runpy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import scipy
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from pyvil import PyvilError
from pyvil.analysis import Comparison, Prediction, Requirements, Verdict

intervals = SimpleNamespace(**runpy.run_path(str(ROOT / "experiments/results/intervals.py")))


def drawn(seed, classes=3, size=60, decimals=1):
    """With many ties."""
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(classes), rng.integers(classes, size=size)]
    logits = (rng.normal(size=(len(labels), classes)) + np.eye(classes)[labels]).round(decimals)
    return Prediction.from_probabilities(scipy.special.softmax(logits, axis=1), labels)


def binary(scores, labels, groups=""):
    scores = np.asarray(scores, float)
    found = Prediction.from_probabilities(np.c_[1 - scores, scores], np.asarray(labels, int))
    found.images["group"] = groups
    return found


@given(st.integers(0, 999), st.integers(2, 4), st.sampled_from([None, 0.2, 0.6]), st.integers(0, 1))
def test_each_figure_is_scikit_learns(seed, classes, threshold, decimals):
    found = drawn(seed, classes, decimals=decimals)
    probs, labels = found.exact_probs, found.labels.numpy()
    metrics = found.metrics(threshold=threshold)
    for index, row in enumerate(metrics["classes"].values()):
        truth, scores = labels == index, probs[:, index]
        calls = probs.argmax(1) == index if threshold is None else scores >= threshold
        (npv, ppv), (specificity, sensitivity), *_ = oracle.precision_recall_fscore_support(
            truth, calls, zero_division=np.nan
        )
        expected = {"n": truth.sum(), "sensitivity": sensitivity, "specificity": specificity}
        expected |= {"ppv": ppv, "npv": npv, "auroc": oracle.roc_auc_score(truth, scores)}
        expected["auprc"] = oracle.average_precision_score(truth, scores)
        assert row == pytest.approx({n: None if np.isnan(x) else x for n, x in expected.items()})
    one_hot = np.eye(classes)[labels]
    assert metrics["auroc"] == pytest.approx(oracle.roc_auc_score(one_hot, probs))
    assert metrics["auprc"] == pytest.approx(oracle.average_precision_score(one_hot, probs))


def test_a_threshold_for_one_of_two_classes_decides_the_other_too():
    rows = binary([0.1, 0.3, 0.3, 0.9], [0, 0, 1, 1]).metrics_by_class(positive=1, threshold=0.2)
    assert rows[["sensitivity", "specificity"]].to_numpy().tolist() == [[0.5, 1], [1, 0.5]]
    with pytest.raises(PyvilError, match="is a probability"):
        drawn(0).metrics(threshold=20)


def test_what_the_labels_cannot_show_is_not_defined():
    metrics = binary([0.1, 0.7, 0.2], [0, 0, 0]).metrics(intervals=True)
    row = metrics["classes"]["1"]
    assert [name for name in row["intervals"] if row[name] is not None] == ["specificity"]
    assert metrics["auroc"] is metrics["auprc"] is metrics["intervals"]["auroc"] is None

    alone = binary([0.1, 0.7, 0.2, 0.9] * 5, [0, 0, 1, 1] * 5, "one patient")
    assert set(alone.metrics(True)["classes"]["1"]["intervals"].values()) == {None}
    found = Comparison.of(alone, binary([0, 0, 1, 1] * 5, [0, 0, 1, 1] * 5, "one patient"))
    assert found.better is found.accuracy["low"] is found.auroc["p_value"] is None
    assert "they come from 1" in found.sentence


def test_the_interval_of_an_auroc_is_near_delongs_in_a_large_sample():
    first, second = intervals.simulate(np.random.default_rng(0), 3000, 0.3, False)
    low, high = first.metrics(True)["classes"]["1"]["intervals"]["auroc"]
    _, covariance = delong(first, second)
    assert (high - low) / 2 == pytest.approx(1.96 * covariance[0, 0] ** 0.5, rel=0.15)


def test_copies_of_a_patients_image_narrow_no_interval():
    once = intervals.simulate(np.random.default_rng(0), 80, 0.4, False)[0]
    once.images["group"] = once.images["path"]
    often = once.select(np.repeat(np.arange(80), 6))
    few, many = (each.metrics_by_class().drop(columns="n") for each in (once, often))
    np.testing.assert_allclose(few, many, atol=0.015)


def delong(*predictions):
    """DeLong, DeLong and Clarke-Pearson (1988), from the table of all pairs."""
    is_positive = predictions[0].labels.numpy() == 1
    scores = np.stack([each.exact_probs[:, 1] for each in predictions])
    wins = (1 + np.sign(scores[:, is_positive, None] - scores[:, None, ~is_positive])) / 2
    covariance = np.cov(wins.mean(2)) / wins.shape[1] + np.cov(wins.mean(1)) / wins.shape[2]
    return wins.mean((1, 2)), covariance


@pytest.mark.parametrize("seed", range(3))
def test_the_paired_auroc_is_delongs(seed):
    pair = intervals.simulate(np.random.default_rng(seed), 600, 0.3, False, (2.0, 2.2))
    (first, second), covariance = delong(*pair)
    error, found = np.sqrt([1, -1] @ covariance @ [1, -1]), Comparison.of(*pair).auroc
    assert (found["difference"], found["standard_error"]) == pytest.approx((second - first, error))
    p_value = 2 * scipy.stats.norm.sf(abs(second - first) / error)
    assert found["p_value"] == pytest.approx(p_value, abs=0.002)


def test_a_comparison_is_antisymmetric_and_finds_no_difference_from_itself():
    first, second = intervals.simulate(np.random.default_rng(0), 150, 0.4, True, (1.0, 3.0))
    there, back = Comparison.of(first, second), Comparison.of(second, first)
    assert (there.better, back.better) == ("second", "first")
    for name in ("accuracy", "nll", "auroc"):
        assert getattr(there, name)["low"] == pytest.approx(-getattr(back, name)["high"])
    same = Comparison.of(first, first)
    assert same.better is None and same.accuracy["low"] < 0 == same.nll["difference"]
    with pytest.raises(PyvilError, match="same images"):
        Comparison.of(first, drawn(0))
    with pytest.raises(PyvilError, match="different classes"):
        Comparison.of(first, replace(second, classes=["x", "y"]))


@pytest.mark.parametrize(("units", "rate", "grouped"), [(20, 0.3, True), (500, 0.02, False)])
def test_intervals_hold_and_equal_runs_are_seldom_called_different(units, rate, grouped):
    held = intervals.measure(units, rate, grouped, trials=40, population=40_000)
    assert held.drop(["false finding", "true finding"]).min() >= 85
    assert held["false finding"] <= 7.5


ERRORS = np.array([[0.7, 0.25, 0.05], [0.1, 0.85, 0.05], [0.3, 0.1, 0.6]])


def called(rng, labels, groups=""):
    calls = (rng.random((len(labels), 1)) > ERRORS.cumsum(1)[labels]).sum(1)
    found = Prediction.from_probabilities(0.1 + 0.7 * np.eye(3)[calls], labels)
    found.images["group"] = groups
    return found


def test_corrected_shares_beat_counting_and_their_intervals_hold():
    rng, gaps, held = np.random.default_rng(0), [], []
    for _ in range(12):
        truth = rng.dirichlet([3, 2, 1], 10)
        labels = np.concatenate([rng.choice(3, 200, p=shares) for shares in truth])
        patients = called(rng, labels, np.repeat(list("abcdefghij"), 200))
        table = patients.to_group_frame(called(rng, np.arange(300) % 3).error_counts())
        share, low, high, count = (
            table[[form.format(c) for c in range(3)]].to_numpy()
            for form in ("share_{}", "share_{}_low", "share_{}_high", "count_{}")
        )
        np.testing.assert_allclose(share.sum(1), 1)
        gaps.append([np.abs(each - truth).mean() for each in (share, count / 200)])
        held.append((low <= truth) & (truth <= high))
    corrected, counted = np.mean(gaps, axis=0)
    assert corrected < 0.75 * counted and np.mean(held) > 0.92
    assert table["prediction"].isna().all()  # Each has several labels, and so no one call.


def test_without_labels_the_shares_are_the_counts():
    table = called(np.random.default_rng(0), np.arange(60) // 25, "a").to_group_frame().iloc[0]
    for c in range(3):
        assert table[f"share_{c}"] == table[f"count_{c}"] / 60
        assert table[f"share_{c}_low"] < table[f"share_{c}"] < table[f"share_{c}_high"]


def test_labels_of_patients_who_err_together_count_for_less():
    labels, groups = np.arange(200) % 2, np.repeat(list("abcdefghij"), 20)
    is_hard = np.isin(groups, ["a", "b", "c"])
    together = binary(np.abs(labels - is_hard), labels, groups).error_counts()
    apart = binary(np.abs(labels - is_hard), labels).error_counts()
    assert apart.tolist() == [[70, 30], [30, 70]] and together.sum() < 4


def test_a_patient_is_the_mean_of_their_images_and_needs_one_label():
    found = binary([0.2, 0.9, 0.7, 0.1, 0.4], [1, 1, 1, 0, 0], ["p", "p", "p", "", "q"])
    patients = found.by_group()
    assert patients.probs[:, 1].tolist() == pytest.approx([0.6, 0.1, 0.4])
    assert (patients.metrics()["accuracy"], list(patients.images["path"])) == (1, ["p", "3", "q"])
    with pytest.raises(PyvilError, match="several for p"):
        binary([0.2, 0.9], [0, 1], "p").by_group()


def rare(found, positives=10, false_alarms=0, negatives=990):
    scores = np.r_[np.arange(positives) < found, np.arange(negatives) < false_alarms]
    return binary(0.1 + 0.8 * scores, np.arange(len(scores)) < positives)


@pytest.mark.parametrize(
    ("sample", "wanted", "verdict"),
    [
        (rare(3), 0.9, "unproven"),
        (rare(6), 0.9, "unproven"),
        (rare(0), 0.9, "not-ready"),
        (rare(10), 0.9, "ready"),
        (rare(10), Requirements(None, 0.9, 0.9, "1"), "unproven"),
        (rare(50, 50, 100), Requirements(None, 0.9, 0.8, "1"), "ready"),
        (rare(50, 50, 100), Requirements(None, 0.9, 0.95, "1"), "not-ready"),
        (rare(50, 50, 990), Requirements(None, 0.9, None, "1"), "not-ready"),
        (rare(0, 50), Requirements(None, None, 0.9, "1"), "not-ready"),
        (rare(0, 50), Requirements(None, 0.9, None, "1", threshold=0.05), "not-ready"),
        (rare(0, 0), Requirements(None, 0.9, 0.9, "1"), "unproven"),
    ],
)
def test_the_common_class_alone_makes_nothing_ready(sample, wanted, verdict):
    assert Verdict.from_labels(sample, wanted).verdict == verdict
