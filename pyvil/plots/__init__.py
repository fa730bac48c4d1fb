"""Plots. Each draws on ``ax``, or on a new figure, and returns the axes."""

from pyvil.plots.adaptation import forecast_range, label_curve
from pyvil.plots.curves import losses, sensitivity
from pyvil.plots.embeddings import tsne
from pyvil.plots.explanations import heat_map, heat_spread, similar_images, suspects, weak_spots
from pyvil.plots.over_time import image_drift, mix_drift
from pyvil.plots.posteriors import (
    domain_posteriors,
    domain_specificity,
    prior_posterior,
    specific_features,
)
from pyvil.plots.predictions import confusion, entropy, gallery, reliability, risk_coverage
from pyvil.plots.screening_curves import class_reliability, net_benefit, precision_recall, roc
from pyvil.plots.sheets import contact_sheet
from pyvil.plots.site_posteriors import site_effects, variation

__all__ = [
    "class_reliability",
    "confusion",
    "contact_sheet",
    "domain_posteriors",
    "domain_specificity",
    "entropy",
    "forecast_range",
    "gallery",
    "heat_map",
    "heat_spread",
    "image_drift",
    "label_curve",
    "losses",
    "mix_drift",
    "net_benefit",
    "precision_recall",
    "prior_posterior",
    "reliability",
    "risk_coverage",
    "roc",
    "sensitivity",
    "similar_images",
    "site_effects",
    "specific_features",
    "suspects",
    "tsne",
    "variation",
    "weak_spots",
]
