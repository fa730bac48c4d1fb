"""Guides over network weights, and their aggregation across domains."""

from .aggregation import aggregate, aggregate_points
from .autonormal import AutoNormalAdapter
from .mean_field import MeanFieldGuide, PointGuide

__all__ = ["AutoNormalAdapter", "MeanFieldGuide", "PointGuide", "aggregate", "aggregate_points"]
