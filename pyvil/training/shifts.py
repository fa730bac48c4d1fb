"""Augmentation for a frozen backbone: the shifts by which views of an image move its features."""

import numpy as np
import torch
from torch import Tensor

from pyvil.data.index import Data
from pyvil.data.views import views_of
from pyvil.training.feed import Feed, to_device


class Shifts:
    """Any image may take any other's shift, so one view of each gives N² augmented ones.

    What a shift owes to its image's class, as when a crop hides the subject, is taken out.
    """

    def __init__(self, feed: Feed, data: Data, labels: np.ndarray) -> None:
        s, everything = feed.settings, np.arange(len(feed))
        views = (views_of(data, number, s.image_size) for number in range(s.views))
        moved = [Feed(feed.learner, view, s, "features")[everything] for view in views]
        self.shifts = torch.stack(moved, 1) - feed[everything][:, None]
        rows = [to_device(np.flatnonzero(labels == c), self.shifts.device) for c in set(labels)]
        means = [self.shifts[each].mean((0, 1)) for each in rows]
        common = torch.stack(means).mean(0)
        for each, mean in zip(rows, means):
            self.shifts[each] -= mean - common

    def draw(self, positions: np.ndarray, rng: np.random.Generator) -> Tensor:
        """The shifts of these images, shuffled, each in either direction."""
        images, device = (
            to_device(rng.permutation(positions), self.shifts.device),
            self.shifts.device,
        )
        views = to_device(rng.integers(self.shifts.shape[1], size=len(images)), device)
        signs = to_device(rng.choice(np.float32([-1, 1]), (len(images), 1)), device)
        return signs * self.shifts[images, views]
