"""Indexing, decoding, splitting, sampling and caching data."""

from pyvil.data.audit import Audit, audit_data
from pyvil.data.index import Data
from pyvil.data.loading import load_data, load_inputs, load_site
from pyvil.data.reading import Reading
from pyvil.data.rendering import read_image
from pyvil.data.rotated import rotated_digits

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
