"""Plots. Each draws on ``ax``, or on a new figure, and returns the axes."""

from pyvil.plots.adaptation import forecast_range, label_curve
from pyvil.plots.curves import losses, sensitivity
from pyvil.plots.embeddings import tsne
from pyvil.plots.posteriors import (
    domain_posteriors,
    domain_specificity,
    prior_posterior,
    specific_features,
)
from pyvil.plots.predictions import confusion, entropy, gallery, reliability, risk_coverage
from pyvil.plots.sheets import contact_sheet
from pyvil.plots.site_posteriors import site_effects, variation

__all__ = [
    "confusion",
    "contact_sheet",
    "domain_posteriors",
    "domain_specificity",
    "entropy",
    "forecast_range",
    "gallery",
    "label_curve",
    "losses",
    "prior_posterior",
    "reliability",
    "risk_coverage",
    "sensitivity",
    "site_effects",
    "specific_features",
    "tsne",
    "variation",
]
