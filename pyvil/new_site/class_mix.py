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
    shares = {name: value for name, (value, _) in _numbers(mix, classes).items()}
    if missing := [name for name in classes if name not in shares]:
        raise PyvilError(f"the class mix omits {listing(missing)}. Give 0 for a class never seen.")
    if not (total := sum(shares.values())):
        raise PyvilError("the class mix gives every class 0")
    return torch.tensor([shares[name] / total for name in classes])


def read_rates(mix: Mapping[Any, float] | str, findings: list[str]) -> dict[str, float]:
    """The share of the images that have each of some findings."""
    rates = {n: x / 100 if per_cent else x for n, (x, per_cent) in _numbers(mix, findings).items()}
    for name in (name for name, rate in rates.items() if rate > 1):
        raise PyvilError(f"the class mix gives '{name}' over 1: write its rate as 0.3 or 30%")
    return rates


def _numbers(mix: Mapping[Any, float] | str, classes: list[str]) -> dict[str, tuple[float, bool]]:
    """Each that is given, and whether in per cent."""
    if hasattr(mix, "items"):
        pairs: list[Any] = list(mix.items())
    else:
        parts = re.findall(r"(.+?=[^=,]*|.+)(?:,|$)", str(mix))  # A name may hold a comma.
        pairs = [part.rpartition("=")[::2] for part in parts]
    found: dict[str, tuple[float, bool]] = {}
    for key, value in pairs:
        if not (name := unicodedata.normalize("NFC", str(key).strip())):
            raise PyvilError(f"write the class mix as {classes[0]}=3,{classes[1]}=1, not '{mix}'")
        if name not in classes:
            raise PyvilError(f"the class mix has an {unknown('class', name, classes)}")
        if name in found:
            raise PyvilError(f"the class mix names '{name}' twice")
        try:
            share = float(value.strip("% ") if isinstance(value, str) else value)
        except (TypeError, ValueError):
            share = math.nan
        if not 0 <= share < math.inf:
            raise PyvilError(f"the class mix gives '{name}' {value}; a share is a number from 0 up")
        found[name] = share, "%" in str(value)
    return found
