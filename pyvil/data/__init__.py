"""Indexing, decoding, splitting, sampling and caching data."""

from pyvil.data.audit import Audit, audit_data
from pyvil.data.images import read_image
from pyvil.data.index import Data
from pyvil.data.loading import load_data, load_inputs, load_site
from pyvil.data.rotated import rotated_digits

__all__ = [
    "Audit",
    "Data",
    "audit_data",
    "load_data",
    "load_inputs",
    "load_site",
    "read_image",
    "rotated_digits",
]
