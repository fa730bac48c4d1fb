import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from torchmetrics.functional.classification import multiclass_calibration_error

import pyvil
from pyvil.analysis import (
    bootstrap_intervals,
    classification_metrics,
    conformal_threshold,
    fit_temperature,
)

seeds = st.integers(0, 10**6)


def calibrated(count, classes, seed=0):
    """Logits, their probabilities, and labels drawn from those."""
    torch.manual_seed(seed)
    logits = 1.5 * torch.randn(count, classes).double()
    return logits, logits.softmax(-1), torch.distributions.Categorical(logits=logits).sample()


@given(seeds, st.sampled_from([2, 7]))
def test_metrics_agree_with_scikit_learn_and_torchmetrics(seed, classes):
    logits, _, labels = calibrated(300, classes, seed)
    probs = (1.5 * logits).softmax(-1)
    confidence, predicted = probs.max(-1)
    correct = (predicted == labels).numpy()
    accuracy, claimed = calibration_curve(correct, confidence, n_bins=15, strategy="quantile")
    errors_in_order = ~correct[confidence.argsort(descending=True)]
    expected = {
        "accuracy": sk.accuracy_score(labels, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted),
        "nll": sk.log_loss(labels, probs),
        "brier": classes * sk.mean_squared_error(np.eye(classes)[labels], probs),
        "ece": multiclass_calibration_error(probs, labels, classes, n_bins=15).item(),
        "ece_equal_mass": np.abs(accuracy - claimed).mean(),
        "error_auroc": sk.roc_auc_score(correct, confidence),
        "aurc": np.mean([errors_in_order[:kept].mean() for kept in range(1, 301)]),
    }
    result = classification_metrics(probs, labels)
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_ties_make_no_metric_depend_on_the_order():
    probs, labels = np.tile([0.7, 0.3], (60, 1)), np.arange(60) // 40
    wanted = classification_metrics(probs, labels[::-1])
    assert classification_metrics(probs, labels) == pytest.approx(wanted)


def test_the_bootstrap_interval_of_accuracy_is_the_binomial_one():
    _, probs, labels = calibrated(2000, 3)
    accuracy = classification_metrics(probs, labels)["accuracy"]
    half = 1.96 * (accuracy * (1 - accuracy) / 2000) ** 0.5
    wanted = [accuracy - half, accuracy + half]
    assert bootstrap_intervals(probs, labels)["accuracy"] == pytest.approx(wanted, abs=0.003)


@pytest.mark.parametrize(
    ("probs", "labels", "message"),
    [
        ([[2.0, -1.0]], [0], "softmax"),
        ([[2.0, 3.0]], [0], "logits"),
        ([], [], "empty"),
        ([[0.5, 0.5]], [2], "class indices"),
    ],
)
def test_bad_input_is_explained(probs, labels, message):
    with pytest.raises(pyvil.PyvilError, match=message):
        classification_metrics(probs, labels)


@pytest.mark.parametrize("classes", [2, 7])
def test_logits_scaled_by_three_give_a_temperature_near_three(classes):
    logits, _, labels = calibrated(20_000, classes)
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.04)


def test_a_few_images_without_a_mistake_do_not_make_the_model_certain():
    logits = 3 * torch.eye(2).repeat(5, 1)
    assert 0.9 < (logits / fit_temperature(logits, logits.argmax(1))).softmax(-1).max() < 0.97


@pytest.mark.parametrize("coverage", [0.8, 0.95])
def test_prediction_sets_reach_their_coverage_on_exchangeable_data(coverage):
    logits, _, labels = calibrated(60_000, 5)
    probs = (2 * logits).softmax(-1)  # The guarantee needs no calibration.
    truth = probs[torch.arange(len(labels)), labels]
    thresholds = [
        conformal_threshold(probs[rows], labels[rows], coverage)
        for rows in torch.arange(39_000).split(39)
    ]
    achieved = np.mean([(truth[39_000:] >= threshold).double().mean() for threshold in thresholds])
    assert achieved == pytest.approx(coverage, abs=0.007)
    with pytest.warns(pyvil.PyvilWarning, match="too few"):
        assert conformal_threshold(probs[:3], labels[:3], coverage) == 0
