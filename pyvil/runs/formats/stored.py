"""A run as its folder holds it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Stored:
    """Each file's content goes by its name without the extension."""

    manifest: dict[str, Any]
    documents: dict[str, Any]
    tensors: dict[str, dict[str, Tensor]]
    #: The paths and groups that were taken out of the documents, by domain and digest.
    names: dict[tuple[str, str], tuple[str, str, Any]] = field(default_factory=dict)
