"""From images to the summaries that the model of sites is fitted to, in bounded memory."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from pyvil.data.indexing.index import Data
from pyvil.data.views import views_of
from pyvil.methods.learner import Learner
from pyvil.models.sites import Summary
from pyvil.settings import Settings
from pyvil.training.feed import Feed

#: Only this many images get views, since they show what views do to any. A site that is summarised
#: by itself gives fewer.
MOST_VIEWED, _MOST_VIEWED_ALONE = 1000, 400
_CHUNK = 2**14

#: Some rows of the data, and what a view adds to the embedding of each.
ViewShifts = tuple[np.ndarray, Tensor]


def summaries(
    data: Data,
    embed: Callable[[np.ndarray], Tensor],
    labels: Tensor,
    classes: int,
    viewed: ViewShifts | None = None,
) -> Iterator[Summary]:
    """One for each domain. ``embed`` gives the embeddings of some rows."""
    for name in data.domains:
        here = (data.table["domain"] == name).to_numpy()
        rows, shifts = np.flatnonzero(here), viewed and viewed[1][here[viewed[0]]]
        chunks = np.array_split(rows, -(-len(rows) // _CHUNK))
        yield Summary.total(
            Summary.of(name, embed(chunk), labels[chunk], classes, None if index else shifts)
            for index, chunk in enumerate(chunks)
        )


def summary_by_site(
    learner: Learner, data: Data, settings: Settings, classes: list[str]
) -> Summary:
    """The sum of what each site would find by itself, whatever the others hold."""

    def alone(site: Data) -> Iterator[Summary]:
        feed = Feed(learner, site, settings, "features")
        labels = torch.from_numpy(site.codes("label", classes))
        viewed = view_shifts(feed, site, _MOST_VIEWED_ALONE)
        return summaries(site, feed.embeddings, labels, len(classes), viewed)

    return Summary.total(s for name in data.domains for s in alone(data[name].in_content_order()))


def view_embeddings(feed: Feed, data: Data, number: int = 0) -> Tensor:
    """Of one view of each image."""
    views = views_of(data, number, feed.settings.image_size)
    return Feed(feed.learner, views, feed.settings, "features").embeddings(np.arange(len(data)))


def view_shifts(feed: Feed, data: Data, most: int = MOST_VIEWED) -> ViewShifts:
    """From a feed of the data's features."""
    rows = first_by_content(data, most)
    plain, shown = feed.embeddings(rows), data.select(rows)
    moved = [view_embeddings(feed, shown, n) - plain for n in range(feed.settings.views)]
    return np.tile(rows, len(moved)), torch.cat([plain[:0], *moved])


def first_by_content(data: Data, count: int) -> np.ndarray:
    """A random sample of rows, such that runs on overlapping data share their cached views."""
    return np.argsort([example.digest for example in data.examples], kind="stable")[:count]
