"""From images to the summaries that the model of sites is fitted to, in bounded memory."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from pyvil.data.indexing.index import Data
from pyvil.data.views import views_of
from pyvil.methods.learner import Learner
from pyvil.methods.shifts import site_priors
from pyvil.models.sites import Summary
from pyvil.settings import Settings
from pyvil.training.feed import Feed, training_entry
from pyvil.training.inference import infer

_CHUNK = 2**14


def site_summaries(
    learner: Learner, data: Data, settings: Settings, classes: list[str]
) -> Iterator[Summary]:
    """What each site would find by itself, whatever the others hold, under the learner as it is."""
    for name in data.domains:
        site = data[name].in_content_order()
        labels, embed = (
            torch.from_numpy(site.codes("label", classes)),
            embedder(learner, site, settings),
        )
        # The first in that order are a random sample, so runs on overlapping data share its views.
        viewed = np.arange(len(site))[: site_priors(settings).most_viewed]
        views = range(0 if learner.backbone.tuning.rewrites else settings.views)
        moves = [view_embeddings(learner, site.select(viewed), settings, n) for n in views]
        shifts = torch.cat(moves) - embed(viewed).repeat(len(moves), 1) if moves else None
        chunks = np.array_split(np.arange(len(site)), -(-len(site) // _CHUNK))
        yield Summary.total(
            Summary.of(name, embed(rows), labels[rows], len(classes), None if index else shifts)
            for index, rows in enumerate(chunks)
        )


def embedder(learner: Learner, data: Data, settings: Settings) -> Callable[[np.ndarray], Tensor]:
    """Gives the standardised features of some rows at the posterior mean, on the CPU."""
    learner.model.eval()
    if not learner.backbone.tuning.rewrites:
        return Feed(learner, data, settings, "features").embeddings
    feed = Feed(learner, data, settings, training_entry(learner, settings))
    return infer(learner, feed, draws=0).embedding.float().__getitem__


def view_embeddings(learner: Learner, data: Data, settings: Settings, number: int = 0) -> Tensor:
    """Of one view of each image."""
    views = views_of(data, number, settings.image_size)
    return embedder(learner, views, settings)(np.arange(len(data)))
