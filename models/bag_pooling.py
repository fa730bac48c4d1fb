"""From the features of a bag's images to one vector, which any head then classifies."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Pooled(NamedTuple):
    """Of some of a bag's images."""

    #: ``[classes]``: ``log sum exp(s)``.
    log_totals: Tensor
    #: Their mean under the attention, and the logarithm of what that divides by.
    features: Tensor
    log_weight: Tensor


class BagPooling(nn.Module):
    """Gives a bag a vector whose linear score is the bag's log-likelihood ratio, at any size.

    An image's score ``s`` for a class is its own such ratio, against the background class. For a
    bag of n, that becomes::

        log mean exp(s)                  if any one image may show the class
        mean(s) · n·worth / (n + worth)  if every image tells a little

    In the first, the vector is the images' mean under ``softmax(s)``, moved until it has those
    scores. Unlike the largest score, it does not rise with the size of a clear bag. In the second,
    it is their plain mean, drawn towards the ``neutral`` point. The images share a patient and a
    site, so no number of them counts for more than ``worth`` independent ones. Until it is
    fitted, it gives the plain mean.
    """

    weight: Tensor
    bias: Tensor
    #: For each class, a move of the features that raises its score by 1, and no other's.
    direction: Tensor
    #: 1 for each class that images can show, and 0 for the background.
    is_sought: Tensor
    #: 1 if any one image may show a class, and otherwise 0.
    attends: Tensor
    #: With a ``worth`` of 0 nothing is drawn towards it. Grades have no such point.
    neutral: Tensor
    worth: Tensor
    #: From a vector's scores to its log-likelihoods.
    gain: Tensor
    offsets: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        for name in ("weight", "direction"):
            self.register_buffer(name, torch.zeros(classes, width))
        for name in ("bias", "offsets"):
            self.register_buffer(name, torch.zeros(classes))
        for name in ("attends", "worth", "gain"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("neutral", torch.zeros(width))
        self.register_buffer("is_sought", torch.ones(classes))

    def forward(self, features: Tensor) -> Tensor:
        """From one bag's ``[images, features]`` to its ``[features]``."""
        return self.join([self.part(features)], features.new_ones(features.shape[0]).sum())

    def log_likelihoods(self, vectors: Tensor) -> Tensor:
        """``[bags, classes]``, up to a constant for each bag."""
        return self.gain * (vectors @ self.weight.T + self.bias) + self.offsets

    def scores(self, features: Tensor) -> Tensor:
        """``[images, classes]``: how much each image speaks for each class.

        For the background, it is how much the image speaks against it if one image may decide.
        """
        scores = features @ self.weight.T + self.bias
        against = scores.masked_fill(self.is_sought == 0, -1e30).amax(1, keepdim=True)
        return scores.where(self.is_sought > 0, against * (2 * self.attends - 1))

    def part(self, features: Tensor) -> Pooled:
        """All that :meth:`join` needs of these images, so that a large bag can come in pieces."""
        scores = self.attends * (features @ self.weight.T + self.bias)
        sought = scores.masked_fill(self.is_sought == 0, -1e30).logsumexp(1)
        return Pooled(scores.logsumexp(0), sought.softmax(0) @ features, sought.logsumexp(0))

    def join(self, parts: Sequence[Pooled], images: Tensor) -> Tensor:
        """The vector of a bag of this many images."""
        log_totals, means, log_weights = (torch.stack(each) for each in zip(*parts))
        mean = log_weights.softmax(0) @ means
        lacking = log_totals.logsumexp(0) - images.log() - self.weight @ mean - self.bias
        moved = mean + self.attends * lacking @ self.direction
        return moved + self.worth / (images + self.worth) * (self.neutral - moved)
