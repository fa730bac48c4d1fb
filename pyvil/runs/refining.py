"""Refining a trained model, from pyvil or from elsewhere."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from pyvil.data.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, listing
from pyvil.methods.learner import Learner
from pyvil.models import Backbone
from pyvil.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from pyvil.runs.fitting import Partition, apply_temperature, fit
from pyvil.runs.run import Run
from pyvil.runs.storage import as_run, load
from pyvil.runs.training import Work, as_names, produce, warn_of_unused
from pyvil.training.chains import feature_width, new_learner, new_network
from pyvil.training.config import Config, gather_options
from pyvil.training.isolation import isolated, pick_device

#: The trained network has these built in.
FIXED = (
    "backbone",
    "finetune",
    "image_size",
    "feature_dim",
    "classifier_hidden",
    "extra_layer",
    "dropout",
    "standardize",
    "preset",
)


def refine(
    run: Run | str | Path,
    data: Any = None,
    method: str | None = None,
    *,
    steps: int | None = None,
    holdout: str | Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    config: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Add stages to a trained run, which is left as it is.

    :param data: by default, the run's own, from where it lay.
    :param method: ``ptg`` (the default), ``ptg-lite``, ``bayesian``, or a control.
    :param steps: its iterations, the setting ``refine_steps``.
    :param holdout: domains to hold out besides those that the run held out.
    """
    options = gather_options(config, settings, method=method, steps=steps, holdout=holdout)
    method, holdout = options.pop("method", "ptg"), options.pop("holdout", None)
    options.pop("plugin", None)
    if "steps" in options:
        options["refine_steps"] = options.pop("steps")
    parent = as_run(run, options.get("device", "auto"))
    if fixed := [name for name in FIXED if name in options]:
        raise PyvilError(
            f"refining cannot change {listing(fixed)}. refine_scope sets how much is refined."
        )
    if out is not None and parent.path and Path(out).resolve() == parent.path.resolve():
        raise PyvilError("the refined run needs a folder other than that of the run it starts from")
    resolved = Config.resolve(
        parent.config | options | {"method": f"{parent.config['method']}+{method}"}
    )
    warn_of_unused(options, [resolved])
    partition = repartition(parent, data, resolved, as_names(holdout))
    if resolved.settings.temperature == "domains":
        require_untouched_backbone(parent)

    def prepare() -> Work:
        learner = copy.deepcopy(parent._learner).to(pick_device(resolved.settings.device))

        def untrained() -> Learner:
            return new_learner(resolved.settings, parent._learner.backbone, partition.train)

        def work(folder: Path | None) -> Run:
            refined = fit(learner, resolved, partition, folder, parent)
            apply_temperature(refined, untrained, resolved, partition, folder)
            return refined

        return work

    request = partition.request(resolved, weights=parent._learner.digest(), parent=parent.config)
    return produce(out, request, overwrite, prepare, lambda path: reopen_like(parent, path))


def repartition(run: Run, data: Any, config: Config, holdout: Sequence[str] = ()) -> Partition:
    """Split data for a run that exists, so that nothing it was fitted to is used to judge it."""
    data = run.provenance.reload() if data is None else load_data(data)
    if seen := [name for name in holdout if name in run.sources]:
        raise PyvilError(f"the run was trained on '{seen[0]}', which can no longer be held out")
    holdout = [*holdout, *(name for name in run.holdout if name in data.domains)]
    # A held-out domain under another name must not slip in as a source.
    new = [name for name in data.domains if name not in [*run.sources, *holdout]]
    if new and run.sources:
        raise PyvilError(
            f"the run has never met the domain '{new[0]}'. Hold it out, or take it away."
        )
    classes = data.select(~data.table["domain"].isin(holdout)).classes
    if differing := sorted(set(classes) ^ set(run.classes)):
        raise PyvilError(
            f"the data's classes differ from the run's in {listing(differing)}. "
            f"The run has {listing(run.classes, 12)}."
        )
    partition = Partition.of(data, holdout, config)
    validation = partition.validation
    seen_before = run.provenance.was_fitted(validation)
    if seen_before.all():
        raise PyvilError("the run was trained on all of this split's validation images")
    train = Data(pd.concat([partition.train.table, validation.table[seen_before]]))
    provenance = replace(partition.provenance, holdout=sorted({*run.holdout, *holdout}))
    return Partition(train, validation.select(~seen_before), partition.held_out, provenance)


def require_untouched_backbone(run: Run) -> None:
    if Config.resolve(run.config).trains_backbone or not run.sources:
        raise PyvilError(
            "holding out source domains in turn trains anew, and this run's backbone is already "
            "fine-tuned. Fit the temperature on validation, or train with temperature=domains."
        )


def reopen_like(run: Run, path: Path) -> Run:
    """Load a run made from ``run``, lending it any modules of the user's own."""
    learner = copy.deepcopy(run._learner)
    learner.collapse(list(learner.guide.sites))
    device, model = str(learner.device), learner.model
    return load(path, device=device, backbone=learner.backbone.body, classifier=model.classifier)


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
    request = {"config": config.to_dict(), "weights": learner.digest()}
    return Run(learner, config.to_dict(), [str(name) for name in classes], _request=request)
