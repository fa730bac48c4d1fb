"""Indexing, decoding, splitting, sampling and caching data."""

from pyvil.data.audit import Audit, audit_data
from pyvil.data.benchmarks.rotated import rotated_digits
from pyvil.data.decoding.rendering import read_image
from pyvil.data.fitted_reading import Reading
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data, load_inputs, load_site

__all__ = [
    "Audit",
    "Data",
    "Reading",
    "audit_data",
    "load_data",
    "load_inputs",
    "load_site",
    "read_image",
    "rotated_digits",
]
