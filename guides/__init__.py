"""Guides over network weights, and their aggregation across domains."""

from .aggregation import aggregate, aggregate_points
from .autonormal import AutoGuideAdapter, gaussian_of
from .gaussian import Gaussian
from .mean_field import GaussianGuide, Guide, MeanFieldGuide, PointGuide

__all__ = [
    "AutoGuideAdapter",
    "Gaussian",
    "GaussianGuide",
    "Guide",
    "MeanFieldGuide",
    "PointGuide",
    "aggregate",
    "aggregate_points",
    "gaussian_of",
]
