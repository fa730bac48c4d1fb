"""Class names as a prior: a linear classifier starts from what their text says, if that helps."""

from pathlib import Path

import numpy as np
import torch

from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError, listing, unknown
from pyvil.methods.learner import Learner
from pyvil.models import Backbone
from pyvil.models.backbones.repositories import Repository
from pyvil.models.backbones.zero_shot import fit_trust, zero_shot_weights
from pyvil.progress import say
from pyvil.settings import Settings
from pyvil.training.feed import Feed

#: The key in ``Learner.helpers``, and so in a run's helpers.safetensors.
TRUST = "name_trust"


def text_tower(backbone: Backbone, settings: Settings, classes: list[str]) -> Repository | None:
    """Where the text tower is, if the names are to be used. Refuses what cannot be honoured."""
    if settings.class_prior == "none":
        return None
    spec = backbone.spec
    repository = Repository(spec.get("repository", str(settings.backbone)), spec.get("revision"))
    is_found = repository.revision or Path(repository.name).is_dir()
    if not (spec.get("has_text") and is_found and repository.has_tokenizer()):
        lacking = (
            "a CLIP or SigLIP backbone with its tokenizer.json, such as "
            "google/siglip-base-patch16-224, by itself"
        )
    elif settings.feature_dim or settings.classifier_hidden:
        lacking = "a linear classifier: set feature_dim and classifier_hidden to 0"
    else:
        for name in sorted((settings.descriptions or {}).keys() - set(classes)):
            raise unknown("class in descriptions,", name, classes)
        return repository
    if settings.class_prior == "names" or settings.descriptions:
        raise PyvilError(f"class names and descriptions need {lacking}")
    return None


def class_texts(classes: list[str], descriptions: dict[str, str] | None = None) -> list[str]:
    """The user's description of each class, or else a caption made of its name."""
    captions = {name: f"a photo of a {name.replace('_', ' ')}." for name in classes}
    return list((captions | (descriptions or {})).values())


@torch.no_grad()
def centre_on_names(learner: Learner, settings: Settings, train: Data, classes: list[str]) -> None:
    """Set an untrained classifier to τ times the zero-shot one, with τ fitted to ``train``.

    A Bayesian method then centres its prior there. At τ = 0 the classifier is left as it is.
    """
    if (repository := text_tower(learner.backbone, settings, classes)) is None:
        return
    model, texts = learner.model.eval(), class_texts(classes, settings.descriptions)
    features = Feed(learner, train, settings, "features")[np.arange(len(train))]
    top = features[:, : learner.backbone.spec["config"]["hidden_size"]].cpu()  # Less other depths.
    weights = zero_shot_weights(repository, texts, top)
    trust = fit_trust(top @ weights.T, torch.tensor(train.codes("label", classes)))
    learner.helpers[TRUST] = torch.tensor(trust)
    say(f"Trust in the class names, from 0 to 1: {trust:g} ({listing(list(map(repr, texts)), 2)})")
    if not trust:
        return
    # What all classes share says nothing, and dropout would turn it into noise.
    weights = trust * (weights - weights.mean(0)).to(features.device)
    weights = torch.nn.functional.pad(weights, (0, features.shape[1] - top.shape[1]))
    if settings.standardize:
        model.standardize.fit(features)
    centre = {"weight": weights * model.standardize.std, "bias": weights @ model.standardize.mean}
    model.classifier.load_state_dict(centre)
