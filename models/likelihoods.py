"""How a label follows from a classifier's outputs."""

import pyro.distributions as dist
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


class Softmax(Likelihood):
    """The outputs are the logits."""

    def distribution(self, outputs: Tensor) -> dist.Categorical:
        """A categorical one."""
        return dist.Categorical(logits=outputs)

    def forward(self, outputs: Tensor) -> Tensor:
        """As they are."""
        return outputs
