"""The hierarchical model of sites over frozen features, and the summary that it is fitted to."""

from .constants import SitePriors
from .disagreement import unstable_directions
from .hierarchy import SiteModel, site_model, whitened_cells
from .one_more_site import SitePosterior, infer_site, trust_model
from .summary import Summary

__all__ = [
    "SiteModel",
    "SitePosterior",
    "SitePriors",
    "Summary",
    "infer_site",
    "site_model",
    "trust_model",
    "unstable_directions",
    "whitened_cells",
]
