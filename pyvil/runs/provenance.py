"""Which data a run has seen."""

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from pyvil.data.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError
from pyvil.files import fingerprint


@dataclass(frozen=True)
class Provenance:
    sources: list[str] = field(default_factory=list)
    holdout: list[str] = field(default_factory=list)
    #: Of each domain's contents.
    fingerprints: dict[str, str] = field(default_factory=dict)
    #: Where the data lay, if on disk.
    origin: dict[str, Any] | None = None
    #: :func:`example_keys` of what the weights or the calibration were fitted to.
    fitted: frozenset[str] = frozenset()

    def was_fitted(self, data: Data) -> np.ndarray:
        return np.array([key in self.fitted for key in example_keys(data)], dtype=bool)

    def reload(self) -> Data:
        if self.origin is None:
            raise PyvilError("this run's data did not come from disk: pass the data")
        try:
            return load_data(**self.origin)
        except PyvilError as error:
            raise PyvilError(f"pass the data, which is not where it was: {error}") from error


def example_keys(data: Data) -> list[str]:
    """Names that survive moving the data: of each example's domain, file name and content."""
    rows = zip(data.table["domain"], data.table["path"], data.examples)
    return [
        fingerprint(domain, PurePath(path).name, example.digest) for domain, path, example in rows
    ]


def image_identity(row: Any) -> tuple[str, str, str]:
    """What tells a saved prediction apart, without its image, after the data has moved."""
    return row.domain, row.label, PurePath(row.path).name
