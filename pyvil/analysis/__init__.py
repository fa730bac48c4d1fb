"""Metrics, calibration and posterior inspection."""

from pyvil.analysis.calibration import (
    Calibration,
    conformal_threshold,
    fit_temperature,
)
from pyvil.analysis.drift import Drift
from pyvil.analysis.findings import Adaptation
from pyvil.analysis.forecast import Forecast
from pyvil.analysis.grades import Grades
from pyvil.analysis.guarantees import (
    certified_referral,
    class_thresholds,
    sensitivity_threshold,
    share_interval,
)
from pyvil.analysis.metrics import bootstrap_intervals, classification_metrics
from pyvil.analysis.paired import Comparison
from pyvil.analysis.panel_prediction import PanelPrediction
from pyvil.analysis.posterior import Posterior
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.verdict import Requirements, Verdict
from pyvil.analysis.weak_spots import WeakSpot, find_weak_spots
from pyvil.analysis.yes_no import Finding, Findings

__all__ = [
    "Adaptation",
    "Calibration",
    "Comparison",
    "Drift",
    "Finding",
    "Findings",
    "Forecast",
    "Grades",
    "PanelPrediction",
    "Posterior",
    "Prediction",
    "Requirements",
    "Verdict",
    "WeakSpot",
    "bootstrap_intervals",
    "certified_referral",
    "class_thresholds",
    "classification_metrics",
    "conformal_threshold",
    "find_weak_spots",
    "fit_temperature",
    "sensitivity_threshold",
    "share_interval",
]
