"""Making a run of a network that was trained elsewhere."""

import copy
import re
from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import nn

from pyvil.analysis.target import Target, target_named
from pyvil.data.loading import are_integers, load_data
from pyvil.errors import PyvilError, listing, warn
from pyvil.fitting.partition import repartition
from pyvil.fitting.produce import scored_run, with_temperature
from pyvil.guides import Gaussian, gaussian_of
from pyvil.guides.mean_field import guide_for
from pyvil.methods.learner import Learner
from pyvil.models import Backbone, Classifier, Objective, SmallCNN
from pyvil.models.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD
from pyvil.models.backbones.tuning import Tuning
from pyvil.models.bayesian import make_bayesian, make_point, weight_sites
from pyvil.models.layers import Dense
from pyvil.runs.chain import Chain, Step
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Record
from pyvil.runs.run import Run
from pyvil.training.config import Config
from pyvil.training.guides_and_priors import storable
from pyvil.training.isolation import isolated, pick_device
from pyvil.training.networks import feature_width, new_network
from pyvil.training.options import as_names

#: Its probabilities already carry whatever class rates it was trained under.
_AS_GIVEN: dict[str, Any] = {"balance_classes": False}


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
        {"method": "erm", "finetune": "all", "head_lr_factor": 1} | _AS_GIVEN | settings | built_in
    )
    backbone = Backbone(copy.deepcopy(featurizer), {"kind": "module"}, mean, std)
    backbone.tune(Tuning(config.settings.finetune))
    with isolated(), torch.no_grad():
        width = feature_width(backbone, config.settings)
        model = new_network(backbone, width, Target(list(map(str, classes))), config.to_dict())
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
    return _imported(learner, classes, config)


def from_pyro(
    model: Any,
    guide: Any,
    *,
    classes: Sequence[Any],
    data: Any = None,
    holdout: str | Sequence[str] | None = None,
    image_size: int | None = None,
    **settings: Any,
) -> Run:
    """A run from copies of a model and guide that you trained with ``SVI``.

    :param model: a ``Classifier``, or an ``Objective`` such as ``VIL`` around one. A backbone that
        is no ``Backbone`` gets images as floats in [0, 1].
    :param guide: pyvil's, a Gaussian autoguide, or your own function with ``Normal`` sites.
    :param classes: the name of each of the model's outputs, in order.
    :param data: what it was trained on, with any ``holdout`` domains, to score it and to let it
        know novel images. Mark the rows that you validated on with ``split``: the other
        source rows count as trained on, and are never scored. A temperature needs some.
    :param image_size: by default, that of the data's first image if it is square, or else 224.
    :param settings: how to predict and to train on, such as ``draws`` and ``lr``.
    """
    objective = getattr(model, "__self__", model)
    network = objective.network if isinstance(objective, Objective) else model
    if not isinstance(network, Classifier):
        raise PyvilError(
            f"the model is a {type(network).__name__}, and a run stores no code. Build it as "
            "pyvil.models.Classifier(your_backbone, ...), and use make_bayesian for more sites."
        )
    q = _posterior(getattr(getattr(guide, "__self__", None), "posterior", guide), network)
    data = None if data is None else load_data(data)
    if image_size is None:
        is_images = data is not None and not data.is_features
        width, height = data.examples[0].content().size if data and is_images else (224, 224)
        image_size = width if width == height else 224
    learner = _as_learner(network, q)
    *hidden, last = [layer for layer in network.classifier.modules() if isinstance(layer, Dense)]
    if last.out_features != len(classes):
        raise PyvilError(
            f"the model has {last.out_features} outputs, but {len(classes)} classes are named"
        )

    has_validation = data is not None and (data.table["split"] == "val").any()
    kind, is_point = learner.backbone.spec["kind"], not q.loc and network.extra is None
    if not has_validation and settings.get("temperature", "none") != "none":
        raise PyvilError("a temperature needs validation rows: mark them with split")
    options = {"temperature": "validation" if has_validation else "none", "augment": "none"}
    options |= _AS_GIVEN
    built_in = {
        "method": "erm" if is_point else "vil",
        "backbone": {"none": None, "small-cnn": kind}.get(
            kind, type(learner.backbone.body).__name__
        ),
        "finetune": learner.backbone.tuning.part,
        "image_size": image_size,
        "feature_dim": network.features.out_features if network.features else 0,
        "classifier_hidden": hidden[0].out_features if hidden else 0,
        "head": "linear" if network.linear else "relu",
        "views": 0,
        "site_model": False,
        "dropout": network.dropout.p,
        "extra_layer": "bayesian" if network.extra else "none",
        "bayesian_features": "features.weight" in q.loc,
    }
    config = Config.resolve(options | settings | built_in)
    learner.to(pick_device(config.settings.device))
    run = _imported(learner, classes, config)
    if data is None:
        return run
    if not has_validation:
        warn("the data marks no val rows, so no source image is scored: all count as trained on")
    # Its own method needs two domains, but scoring does not.
    scoring = Config.resolve(options | settings | built_in | {"method": "erm"})
    parts = repartition(run, data, scoring, as_names(holdout), trained_on_it=True)
    chain = Chain((parts.step("import", config, weights=run.record.weights),))
    record = Record(chain.completed({}, *parts.used), run.record.weights, parts.provenance)
    return with_temperature(scored_run(run.predictor, record, parts))


def _imported(learner: Learner, classes: Sequence[Any], config: Config) -> Run:
    step = Step("import", given={"weights": learner.digest()}, config=config)
    kind, argument = target_named(config.settings.target)
    target = kind(list(map(str, classes)), argument, are_integers(classes))
    if type(learner.model.likelihood) is not type(target.likelihood()):
        raise PyvilError(
            "a run stores no code, so its likelihood must be its target's. Register a "
            "pyvil.Target that has this one, and name it with `target`."
        )
    return Run(
        Predictor(learner, target, config.settings), Record(Chain((step,)), learner.digest())
    )


def _posterior(guide: Any, network: Classifier) -> Gaussian:
    sites = weight_sites(network)
    try:
        if guide is None or isinstance(guide, AutoGuide) or hasattr(guide, "moments"):
            q = Gaussian({}) if guide is None else gaussian_of(guide)
        else:
            q = _traced(guide)
    except (TypeError, ValueError) as error:
        raise PyvilError(f"cannot read that guide: {error}") from error
    if differing := sorted(sites.keys() ^ q.loc.keys()):
        raise PyvilError(f"the sites of the model and the guide differ in {listing(differing)}")
    return q


def _traced(guide: Callable) -> Gaussian:
    """Two traces agree only if no site depends on another's draw."""
    count = sum(
        p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
        for p in signature(guide).parameters.values()
    )
    found = [Gaussian({}), Gaussian({})]
    with torch.random.fork_rng([]), torch.no_grad():
        for q in found:
            trace: Any = poutine.trace(guide).get_trace(*[None] * count)
            for name, site in trace.iter_stochastic_nodes():
                own = getattr(site["fn"], "base_dist", site["fn"])
                if not isinstance(own, dist.Normal | dist.Delta):
                    raise TypeError(f"its site {name} is neither Normal nor Delta")
                q.loc[name] = own.mean
                if isinstance(own, dist.Normal):
                    q.scale[name] = own.scale
    first, second = ([*q.loc.values(), *q.scale.values()] for q in found)
    if not all(map(torch.equal, first, second)):
        raise TypeError("its sites depend on each other")
    return found[0]


def _as_learner(network: Classifier, q: Gaussian) -> Learner:
    """A copy whose backbone is a ``Backbone``, which puts ``body`` into the names of its sites."""
    model, priors = copy.deepcopy(network), {}
    for name, (layer, site) in weight_sites(model).items():
        priors[name] = storable(site.prior, name, layer.get_buffer(site.buffer).expand(site.shape))
    make_point(model, q.loc)
    body, prefix = model.backbone, "backbone."
    if not isinstance(body, Backbone):
        kinds: dict[type, str] = {nn.Identity: "none", SmallCNN: "small-cnn"}
        model.backbone = Backbone(body, {"kind": kinds.get(type(body), "module")}, [0] * 3, [1] * 3)
        prefix = "backbone.body."
    learner = Learner(
        model.eval(), kl_weight=dict.fromkeys(["backbone", "features", "classifier"], 1)
    )
    if not any(weight.requires_grad for weight in body.parameters()):
        learner.backbone.tune(Tuning())

    def renamed(entries: dict[str, Any]) -> dict[str, Any]:
        return {re.sub(r"^backbone\.", prefix, name): value for name, value in entries.items()}

    for name, prior in renamed(priors).items():
        make_bayesian(model, prior, [name])
    learner.guide = guide_for(q.map(renamed))
    return learner
