"""Making a run of a network that was trained elsewhere."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pyvil.errors import PyvilError
from pyvil.methods.learner import Learner
from pyvil.models import Backbone
from pyvil.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Record, Request
from pyvil.runs.run import Run
from pyvil.training.config import Config
from pyvil.training.isolation import isolated, pick_device
from pyvil.training.networks import feature_width, new_network


def from_modules(
    featurizer: nn.Module,
    classifier: nn.Module,
    classes: Sequence[Any],
    *,
    image_size: int = 224,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    **settings: Any,
) -> Run:
    """Wrap copies of a network trained elsewhere, to refine, evaluate or calibrate it.

    :param featurizer: maps images, normalised by ``mean`` and ``std``, to feature vectors.
    :param classes: the name of each of the classifier's outputs, in order.
    :param settings: how to train on, such as ``lr``, ``batch_size`` and ``augment``.
    """
    built_in = {"backbone": type(featurizer).__name__, "image_size": image_size, "feature_dim": 0}
    config = Config.resolve(
        {"method": "erm", "finetune": "all", "head_lr_factor": 1} | settings | built_in
    )
    backbone = Backbone(copy.deepcopy(featurizer), {"kind": "module"}, mean, std)
    backbone.set_finetune(config.settings.finetune)
    with isolated(), torch.no_grad():
        width = feature_width(backbone, config.settings)
        model = new_network(backbone, width, len(classes), config.to_dict())
        own = copy.deepcopy(classifier).cpu().eval().requires_grad_(True)
        try:
            outputs = own(torch.zeros(1, width)).shape[-1]
        except RuntimeError as error:
            raise PyvilError(f"the classifier does not take {width} features: {error}") from error
    if outputs != len(classes):
        raise PyvilError(
            f"the classifier has {outputs} outputs, but {len(classes)} classes are named"
        )
    if type(own) is nn.Linear and own.bias is not None:
        model.classifier.load_state_dict(own.state_dict())  # so that loading it takes no code
    else:
        model.classifier = own
    learner = Learner(model.eval()).to(pick_device(config.settings.device))
    record = Record(Request(config, {"weights": learner.digest()}), learner.digest())
    return Run(Predictor(learner, [str(name) for name in classes], config.settings), record)
