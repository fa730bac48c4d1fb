"""Fish (Shi et al., 2022): first-order gradient matching between domains."""

import torch

from pyvil.methods.base import Method
from pyvil.methods.elbo import Terms
from pyvil.methods.learner import Batch
from pyvil.methods.search import Choice
from pyvil.settings import Settings, setting


class FishSettings(Settings):
    fish_step: float = setting(0.5, "ε: how far to move towards the inner loop's end", gt=0, le=1)


class Fish(Method, name="fish"):
    """Steps through the domains in random order, then keeps a share of the way travelled."""

    settings: FishSettings
    settings_type = FishSettings
    search_space = {**Method.search_space, "fish_step": Choice((0.05, 0.1, 0.5))}  # noqa: RUF012
    min_domains = 2

    def step(self, batch: Batch, progress: float) -> Terms:
        weights = [w for group in self.optimizers[0].param_groups for w in group["params"]]
        start, parts = [weight.detach().clone() for weight in weights], batch.by_domain()
        order = torch.randperm(len(parts)).tolist()
        inner = [self.descend(self.loss(parts[domain], progress)) for domain in order]
        with torch.no_grad():
            for weight, before in zip(weights, start):
                weight.lerp_(before, 1 - self.settings.fish_step)
        return {name: torch.stack([terms[name] for terms in inner]).mean() for name in inner[0]}
