"""Bayesian invariant risk minimisation (Lin, Dong, Wang and Zhang, 2022)."""

from typing import Any

import pyro
from torch import Tensor

from pyvil.methods.irm import squared_slope
from pyvil.methods.penalties import Delayed, DelayedSettings
from pyvil.methods.search import Around, LogUniform
from pyvil.models import Activations
from pyvil.settings import setting


class BayesIRMSettings(DelayedSettings):
    birm_weight: float = setting(1.0, "λ: weight of the expected squared slopes", ge=0)
    birm_scale: float = setting(0.1, "σ of the posterior of the logits' multiplier", ge=0)
    birm_draws: int = setting(10, "draws of that multiplier per step", ge=1, le=1000)


class BayesIRM(Delayed, name="bayes-irm"):
    """Adds ``λ·mean_d E (∂R_d(w·logits)/∂w)²`` over w ~ N(1, σ²).

    To first order, that is the likelihood that a domain would gain by one step of its own away
    from the shared posterior, under the same noise.
    """

    settings: BayesIRMSettings
    settings_type = BayesIRMSettings
    search_space = {  # noqa: RUF012
        **Delayed.search_space,
        "birm_weight": LogUniform(0.1, 1e4),
        "birm_scale": Around(3),
    }

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        s = self.settings
        scales = out.z.new_empty(s.birm_draws).normal_(1, s.birm_scale)
        penalty = squared_slope(out.logits, labels, kwargs["domain_slices"], scales)
        pyro.factor("bayes_irm", -self.active * s.birm_weight * penalty)
