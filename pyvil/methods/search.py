"""Distributions from which a sweep draws a setting."""

import math
import random
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Choice:
    """One of these values."""

    values: tuple[Any, ...]

    def draw(self, rng: random.Random, default: Any) -> Any:
        """One trial's value."""
        return rng.choice(self.values)


@dataclass(frozen=True)
class LogUniform:
    """Log-uniform between two bounds."""

    low: float
    high: float

    def draw(self, rng: random.Random, default: Any) -> float:
        """One trial's value."""
        return float(f"{math.exp(rng.uniform(math.log(self.low), math.log(self.high))):.3g}")


@dataclass(frozen=True)
class Around:
    """Log-uniform within a factor of the value that the setting would otherwise have."""

    factor: float

    def draw(self, rng: random.Random, default: float) -> float:
        """One trial's value."""
        return float(f"{default * self.factor ** rng.uniform(-1, 1):.3g}")


Space = Choice | LogUniform | Around
