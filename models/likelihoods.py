"""How a label follows from a classifier's outputs."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn


class Likelihood(nn.Module):
    """Subclass it for one of your own. Any parameters train, and are stored, with the head.

    >>> class Sloppy(Likelihood):  # One label in ten is drawn at random.
    ...     def distribution(self, outputs):
    ...         return dist.Categorical(0.9 * outputs.softmax(-1) + 0.1 / outputs.shape[-1])
    >>> Sloppy()(torch.tensor([20.0, 0.0])).exp()
    tensor([0.9500, 0.0500])
    """

    def distribution(self, outputs: Tensor) -> dist.Categorical:
        """Of the label, given ``outputs [..., images, classes]``."""
        raise NotImplementedError

    def forward(self, outputs: Tensor) -> Tensor:
        """The logit of each class, on which a site's effect and the temperature then act."""
        return self.distribution(outputs).logits

    def start_at(self, bias: Tensor) -> None:
        """Set any parameters to suit a linear head that starts with this bias."""


class Softmax(Likelihood):
    """The outputs are the logits."""

    def distribution(self, outputs: Tensor) -> dist.Categorical:
        """A categorical one."""
        return dist.Categorical(logits=outputs)

    def forward(self, outputs: Tensor) -> Tensor:
        """As they are."""
        return outputs


class AdjacentGrades(Likelihood):
    """The adjacent-categories model of ordered labels (Agresti, 2010, section 4.1)::

        log p(k + 1) / p(k) = score − cut[k]

    One score, the outputs' trend over the grades, moves belief along them. It stays in this family
    under a temperature and under a site's offsets to the logits, which move the cuts.
    """

    steps: Tensor

    def __init__(self, grades: int) -> None:
        super().__init__()
        self.register_buffer("steps", torch.arange(grades) - (grades - 1) / 2, persistent=False)
        #: Its differences are the cuts.
        self.bias = nn.Parameter(-self.steps.square() / 2)

    def distribution(self, outputs: Tensor) -> dist.Categorical:
        """A categorical one."""
        return dist.Categorical(logits=self(outputs))

    def forward(self, outputs: Tensor) -> Tensor:
        """The logit of each grade."""
        return self._trend(outputs) + self.bias

    def start_at(self, bias: Tensor) -> None:
        """Take over the part of it that is no trend."""
        self.bias.detach().copy_(bias - self._trend(bias))

    def _trend(self, outputs: Tensor) -> Tensor:
        score = (outputs * self.steps).sum(-1, keepdim=True) / self.steps.square().sum()
        return score * self.steps
