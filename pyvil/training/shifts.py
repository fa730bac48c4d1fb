"""Augmentation for a frozen backbone: the shifts by which views of an image move its features."""

import numpy as np
import torch
from torch import Tensor

from pyvil.data.index import Data
from pyvil.data.views import views_of
from pyvil.training.feed import Feed, to_device

#: Only this many images get views, since the rest can borrow their shifts.
MOST_VIEWED = 1000
#: A new site also moves features in ways that no view does: noise of this share of their variance.
_UNFORESEEN = 0.2


class Shifts:
    """Any image may take any other's shift, so one view of each gives N² augmented ones.

    What a shift owes to its image's class, as when a crop hides the subject, is taken out.
    """

    def __init__(self, feed: Feed, data: Data, labels: np.ndarray) -> None:
        # Chosen by content, so that runs on overlapping data share most of their cached views.
        rows = np.argsort([example.digest for example in data.examples], kind="stable")[
            :MOST_VIEWED
        ]
        s, chosen, labels = feed.settings, data.select(rows), labels[rows]
        views = (views_of(chosen, number, s.image_size) for number in range(s.views))
        moved = [Feed(feed.learner, view, s, "features")[np.arange(len(rows))] for view in views]
        shifts = torch.stack(moved, 1) - feed[rows][:, None]
        classes = [to_device(np.flatnonzero(labels == c), shifts.device) for c in np.unique(labels)]
        means = [shifts[each].mean((0, 1)) for each in classes]
        for each, mean in zip(classes, means):
            shifts[each] -= mean - torch.stack(means).mean(0)
        self.shifts = torch.cat([shifts, -shifts]).flatten(0, 1)
        self.noise = (_UNFORESEEN * feed[rows].var(0, correction=0)).sqrt()

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        """Random shifts, each in either direction."""
        rows = to_device(rng.integers(len(self.shifts), size=count), self.shifts.device)
        return self.shifts[rows] + self.noise * torch.randn_like(self.shifts[rows])
