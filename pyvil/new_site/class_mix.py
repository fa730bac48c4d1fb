"""Reading the class mix that a user states."""

import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyvil.errors import PyvilError, listing, unknown


def read_mix(mix: Mapping[Any, float] | str, classes: list[str]) -> Tensor:
    """Shares that sum to 1, in the order of the classes."""
    if hasattr(mix, "items"):
        pairs: list[Any] = list(mix.items())
    else:
        parts = re.findall(r"(.+?=[^=,]*|.+)(?:,|$)", str(mix))  # A name may hold a comma.
        pairs = [part.rpartition("=")[::2] for part in parts]
    shares: dict[str, float] = {}
    for key, value in pairs:
        if not (name := unicodedata.normalize("NFC", str(key).strip())):
            raise PyvilError(f"write the class mix as {classes[0]}=3,{classes[1]}=1, not '{mix}'")
        if name not in classes:
            raise PyvilError(f"the class mix has an {unknown('class', name, classes)}")
        if name in shares:
            raise PyvilError(f"the class mix names '{name}' twice")
        try:
            shares[name] = float(value.strip("% ") if isinstance(value, str) else value)
        except (TypeError, ValueError):
            shares[name] = math.nan
        if not 0 <= shares[name] < math.inf:
            raise PyvilError(f"the class mix gives '{name}' {value}; a share is a number from 0 up")
    if missing := [name for name in classes if name not in shares]:
        raise PyvilError(f"the class mix omits {listing(missing)}. Give 0 for a class never seen.")
    if not (total := sum(shares.values())):
        raise PyvilError("the class mix gives every class 0")
    return torch.tensor([shares[name] / total for name in classes])
