"""Augmentation for a frozen backbone: the shifts by which views of an image move its features."""

import numpy as np
import torch
from torch import Tensor

from pyvil.data.index import Data
from pyvil.data.views import views_of
from pyvil.methods.learner import Task
from pyvil.training.feed import Feed, to_device

#: Only this many images get views, since the rest can borrow their shifts.
MOST_VIEWED, _MOST_JUDGED = 1000, 4000
#: A new site also moves features in ways that no view does: noise of this share of their variance.
_UNFORESEEN = 0.2
#: The weights to choose from, and the accuracy that a greater one may cost.
_WEIGHTS, _TOLERANCE = (3.0, 1.0, 0.3, 0.1, 0.03), 0.01


class Shifts:
    """Any image may take any other's shift, so one view of each gives N² augmented ones.

    What a shift owes to its image's class, as when a crop hides the subject, is taken out.
    """

    def __init__(self, feed: Feed, data: Data, task: Task) -> None:
        # Chosen by content, so that runs on overlapping data share most of their cached views.
        rows = np.argsort([example.digest for example in data.examples], kind="stable")[
            :MOST_VIEWED
        ]
        s, chosen, labels = feed.settings, data.select(rows), task.labels[rows]
        views = (views_of(chosen, number, s.image_size) for number in range(s.views))
        moved = [Feed(feed.learner, view, s, "features")[np.arange(len(rows))] for view in views]
        shifts = torch.stack(moved, 1) - feed[rows][:, None]
        classes = [to_device(np.flatnonzero(labels == c), shifts.device) for c in np.unique(labels)]
        means = [shifts[each].mean((0, 1)) for each in classes]
        for each, mean in zip(classes, means):
            shifts[each] -= mean - torch.stack(means).mean(0)
        self.shifts = torch.cat([shifts, -shifts]).flatten(0, 1)
        self.noise = (_UNFORESEEN * feed[rows].var(0, correction=0)).sqrt()
        self.weight = s.view_weight if s.view_weight is not None else self._choose(feed, task)

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        """Random shifts, each in either direction."""
        rows = to_device(rng.integers(len(self.shifts), size=count), self.shifts.device)
        return self.shifts[rows] + self.noise * torch.randn_like(self.shifts[rows])

    def _choose(self, feed: Feed, task: Task) -> float:
        """The greatest weight that costs a left-out source next to nothing.

        Views can erase what tells the classes apart, as a crop does to a digit. The judge is the
        linear discriminant that the penalty approximates, which has a closed form.
        """
        rows = np.unique(np.linspace(0, len(feed) - 1, _MOST_JUDGED).astype(int))
        features, labels = feed[rows].cpu(), torch.from_numpy(task.labels[rows])
        std = features.var(0).add(0.01 * features.var(0).mean() + 1e-12).sqrt()
        x, shifts = (features - features.mean(0)) / std, self.shifts.cpu() / std
        nuisance = shifts.T @ shifts / len(shifts) + _UNFORESEEN * torch.eye(len(std))
        folds = (task.domains[rows] if len(task.domain_names) > 1 else np.arange(len(rows))) % 4
        members, scores = torch.nn.functional.one_hot(labels).float(), torch.zeros(len(_WEIGHTS))
        for fold in np.unique(folds):
            known = torch.from_numpy(folds != fold)
            means = members[known].T @ x[known] / members[known].sum(0).clamp(min=1)[:, None]
            noise, sizes = x[known] - means[labels[known]], members[~known].sum(0)
            within, counts = noise.T @ noise / max(len(noise), 1), 1 / sizes[labels[~known]]
            for index, weight in enumerate(_WEIGHTS):
                slopes = torch.linalg.solve(within + 2 * weight * nuisance, means.T)
                logits = x[~known] @ slopes - (means.T * slopes).sum(0) / 2
                scores[index] += counts[logits.argmax(1) == labels[~known]].sum() / counts.sum()
        is_good = scores >= scores.max() - _TOLERANCE * len(np.unique(folds))
        return _WEIGHTS[int(is_good.nonzero()[0])]
