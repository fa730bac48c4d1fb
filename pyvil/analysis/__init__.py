"""Metrics, calibration and posterior inspection."""

from pyvil.analysis.calibration import (
    Calibration,
    conformal_threshold,
    fit_temperature,
    referral_threshold,
)
from pyvil.analysis.metrics import bootstrap_intervals, classification_metrics
from pyvil.analysis.posterior import Posterior
from pyvil.analysis.prediction import Prediction

__all__ = [
    "Calibration",
    "Posterior",
    "Prediction",
    "bootstrap_intervals",
    "classification_metrics",
    "conformal_threshold",
    "fit_temperature",
    "referral_threshold",
]
