"""Fitting how a bag's images are pooled, before any head sees the bags."""

import numpy as np
import torch

from pyvil.analysis.target import Target
from pyvil.data.indexing.index import Data
from pyvil.data.indexing.patients import units
from pyvil.methods.learner import Learner
from pyvil.methods.shifts import site_priors
from pyvil.models.bag_search import fit_pooling
from pyvil.settings import Settings
from pyvil.training.feed import image_features

#: The fit holds no more images than this, of one bag or of all; and no more bags.
_MOST_OF_A_BAG, _MOST_IMAGES, _MOST_BAGS = 2000, 60_000, 4000


def fit_bags(learner: Learner, train: Data, settings: Settings, target: Target) -> None:
    if (pooling := learner.model.pooling) is None:
        return
    # In the order of their digests, the first bags and a bag's first images are a random sample.
    train = train.in_content_order()
    turns = train.table.groupby(["domain", "label"]).cumcount().to_numpy()
    train = train.select(turns.argsort(kind="stable")[:_MOST_BAGS])
    bags = [bag.parts[:_MOST_OF_A_BAG] for bag in train.examples]
    sizes = np.array(list(map(len, bags)))
    kept = np.flatnonzero(sizes.cumsum() <= _MOST_IMAGES)
    train, images = train.select(kept), [image for place in kept for image in bags[place]]
    features = image_features(learner, images, settings).cpu().split(sizes[kept].tolist())
    codes = target.encode(train.table["label"]), train.codes("domain", train.domains), units(train)
    labels, sites, patients = (torch.tensor(each).long() for each in codes)
    shape = len(target.classes), learner.backbone.members, bool(site_priors(settings).order)
    pooling.load_state_dict(fit_pooling(features, labels, sites, patients, *shape).state_dict())
