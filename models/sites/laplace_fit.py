"""Pyro's Laplace approximation, for a model with a handful of latent numbers."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoLaplaceApproximation, init_to_mean
from torch import Tensor


def fit_laplace(model: Callable[..., Any], *args: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """Each latent site's mode and standard deviation. It leaves Pyro's and torch's state alone."""
    with torch.random.fork_rng([]), pyro.get_param_store().scope(), torch.enable_grad():
        guide, elbo = AutoLaplaceApproximation(model, init_loc_fn=init_to_mean), Trace_ELBO()
        guide(*args)
        optimizer = torch.optim.LBFGS(
            guide.parameters(), max_iter=40, tolerance_change=1e-6, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            (value := elbo.differentiable_loss(model, guide, *args)).backward()
            return value

        optimizer.step(loss)
        # The 84th percentile of a Gaussian lies one deviation above its mode.
        found = guide.laplace_approximation(*args).quantiles([0.5, 0.8413], *args)
    return {name: (mode.detach(), (above - mode).detach()) for name, (mode, above) in found.items()}
