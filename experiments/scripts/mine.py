"""A method in a file of your own, with a setting, a helper module and its own optimiser.

pyvil sweep DATA --out SWEEP --plugin mine.py --methods erm,centres,centres+ptg --trials 3
"""

import pyro
import torch

from pyvil.methods import LogUniform, Method, Settings, setting


class CentresSettings(Settings):
    alpha: float = setting(0.01, "weight of the distance to the class centres", ge=0)


class Centres(Method, name="centres"):
    """Centre loss (Wen et al., 2016): pulls each image's features to its class's learnt centre."""

    settings_type = CentresSettings
    search_space = Method.search_space | {"alpha": LogUniform(1e-3, 1)}

    def prepare(self):
        classes = self.task.labels.max() + 1
        self.helpers["centres"] = torch.nn.Embedding(classes, self.settings.feature_dim)

    def make_optimizer(self, groups):
        return torch.optim.RMSprop(groups, momentum=0.5)

    def penalize(self, out, labels, domains, **kwargs):
        distance = (out.z - self.helpers["centres"](labels)).square().mean()
        pyro.factor("centre_distance", -self.settings.alpha * distance)
