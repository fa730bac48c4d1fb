"""Temperature scaling, conformal prediction sets and a threshold for referral."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from pyvil.analysis.metrics import check_probabilities
from pyvil.errors import PyvilError, warn


@dataclass(frozen=True)
class Calibration:
    """What turns a model's averaged log-probabilities into decisions."""

    temperature: float = 1.0
    #: ``none``, ``validation``, ``domains``, ``site``, ``views`` of the site's images, or ``model``
    #: where the model of sites says how sure to be, and the temperature is 1.
    fitted_on: str = "none"
    coverage: float | None = None
    #: A prediction set holds the top class and every class at least this probable.
    set_threshold: float | None = None
    max_error: float | None = None
    #: An image is referred to a person if its confidence is below this.
    referral_threshold: float | None = None
    #: Whether a temperature over 1 raises the mutual information too.
    scales_information: bool = False
    #: An image is also referred if its novelty is above this.
    novelty_threshold: float | None = None
    #: If given, these replace ``set_threshold``: one for each class.
    class_thresholds: list[float] | None = None
    #: How sure it is that ``max_error`` and ``sensitivity`` are kept.
    confidence: float | None = None
    #: ``sample`` (random labels of the site), ``cross-validation``, or ``none``: see the manual.
    guarantee: str = "none"
    #: The labelled images that it was fitted to: their count, accuracy and its 95% interval.
    images: int | None = None
    accuracy: float | None = None
    accuracy_interval: list[float] | None = None
    #: For screening: an image is flagged if this class is at least ``flag_threshold`` probable.
    positive: str | None = None
    sensitivity: float | None = None
    flag_threshold: float | None = None
    #: The share of the other classes' images that this threshold leaves unflagged.
    specificity: float | None = None
    #: If no limit was asked for and 5% is not shown: the fewest more labels that could show it.
    labels_short: int | None = None
    #: The same for positive labels, and a sensitivity of 95%.
    positives_short: int | None = None
    #: The share of the labelled images that is referred.
    referred: float | None = None
    #: ``[true, predicted]``: a random sample of the site's labels, which corrects class shares.
    errors: list[list[float]] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise PyvilError(f"the temperature is {self.temperature}, and must be positive")
        thresholds = [f"{kind}_threshold" for kind in ("set", "referral", "novelty", "flag")]
        for name in ("coverage", "max_error", *thresholds):
            if not 0 <= (getattr(self, name) or 0) <= math.nextafter(1.0, 2.0):
                raise PyvilError(f"{name} is {getattr(self, name)}; it must lie between 0 and 1")

    @property
    def refers_everything(self) -> bool:
        """Whether no image is left to the model."""
        return (self.referral_threshold or 0) > 1


def temper(
    log_probs: Tensor, information: Tensor, calibration: Calibration
) -> tuple[Tensor, Tensor, Tensor]:
    """Probabilities, entropy and mutual information at a temperature.

    The temperature acts on the average over draws, so it never changes the predicted class and
    can be refitted from saved predictions. The mutual information falls with the entropy, but
    never rises: doubt that a temperature adds does not come from the weights.
    """

    def entropy(log_p: Tensor) -> Tensor:
        return -(log_p.exp() * log_p).sum(-1)

    tempered = (log_probs / calibration.temperature).log_softmax(-1)
    share = (information / entropy(log_probs).clamp(min=1e-12)).clamp(0, 1)
    total = entropy(tempered).abs()  # not -0.0
    scaled = share * total
    return (
        tempered.exp(),
        total,
        scaled if calibration.scales_information else scaled.minimum(information),
    )


def prediction_sets(scores: Tensor, calibration: Calibration) -> Tensor:
    """``[images, classes]``: the top class, and those whose score reaches their threshold."""
    least = scores.new_tensor(calibration.class_thresholds or calibration.set_threshold)
    return (scores >= least) | (scores == scores.amax(-1, keepdim=True))


def referrals(probs: Tensor, novelty: Tensor | None, calibration: Calibration) -> Tensor:
    """Whether each image is too doubtful, or too novel, to be left to the model."""
    least = calibration.referral_threshold
    assert least is not None
    refer = probs.amax(-1) < probs.new_tensor(least)
    if novelty is None or calibration.novelty_threshold is None:
        return refer
    return refer | (novelty > calibration.novelty_threshold)


def fit_temperature(
    logits: Any, labels: Any, weights: Any = None, spread: float | None = None
) -> float:
    """The T between 0.05 and 20 that minimises the NLL of ``softmax(logits / T)``.

    As in Platt scaling, one more image's worth of belief is spread over all classes. Without it,
    a small set with no mistakes in it would drive T to zero.

    :param spread: instead, put a Normal prior of this scale on log T. Few images then leave T
        near 1, where Platt's doubt would make the model underconfident.
    """
    logits = np.asarray(logits).astype(np.float64)
    _, labels = check_probabilities(torch.from_numpy(logits).softmax(-1), labels)
    known = labels >= 0
    if not known.any():
        raise PyvilError("no image has a class that the model knows, so no temperature fits")
    weights = np.ones(len(labels)) if weights is None else np.asarray(weights)
    logits, labels, weights = logits[known], labels[known], weights[known]
    doubt = 0 if spread else 1 / (len(labels) + 2)

    def nll(log_temperature: float) -> float:
        log_p = scipy.special.log_softmax(logits / math.exp(log_temperature), axis=1)
        expected = (1 - doubt) * log_p[np.arange(len(labels)), labels] + doubt * log_p.mean(1)
        prior = (log_temperature / spread) ** 2 / 2 if spread else 0
        return prior / len(labels) - np.average(expected, weights=weights)

    return math.exp(scipy.optimize.minimize_scalar(nll, bounds=(-math.log(20), math.log(20))).x)


def conformal_threshold(probs: Any, labels: Any, coverage: float) -> float:
    """Split conformal prediction: classes this probable hold the truth ``coverage`` of the time."""
    return threshold_of(*check_probabilities(probs, labels), coverage)


def threshold_of(scores: np.ndarray, labels: np.ndarray, coverage: float) -> float:
    """The same for any scores from 0 to 1."""
    if not 0 < coverage < 1:
        raise PyvilError(f"coverage is {coverage}; it must lie between 0 and 1, such as 0.9")
    truth = np.where(labels >= 0, scores[np.arange(len(labels)), labels], 0)
    rank = math.floor((len(labels) + 1) * (1 - coverage) + 1e-9)
    if not rank:
        warn(f"{len(labels)} images are too few for {coverage:.1%} coverage: sets hold every class")
    return float(np.sort(truth)[rank - 1]) if rank else 0.0
