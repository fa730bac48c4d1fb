"""A method in a user's own file: V-REx (Krueger et al., 2021).

pyvil sweep DATA --out sweeps/vrex --plugin vrex.py --methods erm,vrex,vrex+ptg --trials 3
"""

import pyro
import torch

from pyvil.methods import LogUniform, Method, Settings, setting


class VRExSettings(Settings):
    vrex_weight: float = setting(1.0, "weight of the variance of the domains' risks", ge=0)


class VREx(Method, name="vrex"):
    settings_type = VRExSettings
    search_space = Method.search_space | {"vrex_weight": LogUniform(0.1, 100)}
    min_domains = 2

    def penalize(self, out, labels, domains, *, domain_slices):
        losses = torch.nn.functional.cross_entropy(out.logits, labels, reduction="none")
        risks = torch.stack([losses[rows].mean() for rows in domain_slices])
        pyro.factor("risk_variance", -self.settings.vrex_weight * risks.var())
