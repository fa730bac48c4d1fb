"""A site's part in a federation. It keeps nothing between requests, so a crash loses nothing."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pyvil.analysis.target import Target
from pyvil.consortium import messages
from pyvil.consortium.summarize import header_for, load_own_data, read_own_data, summarize
from pyvil.consortium.summary_file import SiteSummary
from pyvil.data.indexing.index import Data
from pyvil.data.views import views_of
from pyvil.errors import PyvilError, listing
from pyvil.guides import MeanFieldGuide
from pyvil.methods.base import take_step
from pyvil.methods.discriminant import attach_posterior
from pyvil.methods.learner import Batch, Task
from pyvil.methods.ptg import PTG
from pyvil.models.sites import Summary
from pyvil.settings import Settings
from pyvil.training.checkpoints import assign
from pyvil.training.config import Config
from pyvil.training.feed import Feed, to_device, training_entry
from pyvil.training.isolation import isolated, reseed
from pyvil.training.networks import build_learner
from pyvil.training.summarising import site_summaries


def answer(
    request: bytes, data: Any, site: str, device: str = "auto", skip_small_classes: bool = False
) -> bytes:
    """The reply of the site that holds ``data``: a summary, or its part of one round."""
    facts, tensors = messages.unpack(request)
    if facts["kind"] == "summary":
        options = facts["settings"] | {"device": device, "skip_small_classes": skip_small_classes}
        is_unnamed = facts.get("rewrites") and not {"backbone", "preset"} & options.keys()
        if is_unnamed and not load_own_data(data, site).is_features:
            options["backbone"] = Settings().backbone  # Rounds fine-tune it, so it is no committee.
        return summarize(data, site=site, **options).to_bytes()
    config = replace(Config.from_json(facts["config"]), runtime={"device": device})
    images, reading = read_own_data(load_own_data(data, site), config.settings, skip_small_classes)
    if strange := sorted(set(images.classes) - set(facts["classes"])):
        raise PyvilError(f"the site has gained the class {listing(strange)} since its summary")
    with isolated():
        method = _network(config, facts, images, tensors["shared"])
        if facts["kind"] == "round":
            return _round(method, images, facts, tensors["own"])
        learner, settings, classes = method.learner, config.settings, images.classes
        found = Summary.total(site_summaries(learner, images, settings, classes))
        learner.collapse(list(learner.guide.sites))
        return SiteSummary(
            header_for(learner, settings, reading, [site], classes), found
        ).to_bytes()


def _network(config: Config, facts: dict[str, Any], images: Data, shared: messages.Tensors) -> PTG:
    """The centre's. Only what trains has travelled; the rest is the pretrained backbone."""
    width = len(images.examples[0].content()) if images.is_features else None
    learner = build_learner(config, facts["backbone"], Target(facts["classes"]), width)
    names = learner.model.layer_weights("features")
    weights = {name: learner.model.get_parameter(name) for name in names}
    attach_posterior(learner, MeanFieldGuide.from_weights(weights))
    labels = images.codes("label", facts["classes"])
    method = messages.ptg_over(learner, config, Task(labels, 0 * labels, images.domains))
    assign(messages.shared_tensors(method), shared)
    learner.model.eval()
    return method


def _round(method: PTG, images: Data, facts: dict[str, Any], own: messages.Tensors) -> bytes:
    """The gradient that ends the round before, and then this site's own step of this one."""
    (shared, optimizer), learner, step = method.optimizers, method.learner, facts["step"]
    settings, whole = method.settings, method.learner.backbone
    entry = training_entry(learner, settings)

    def batch(step: int, purpose: str) -> list[Batch]:
        rng = np.random.default_rng(reseed(settings.seed, images.domains, step))
        rows = method.sampler.by_domain(rng, max(1, settings.batch_size // facts["sites"]))
        learner.model.backbone = whole
        drawn = images.select(rows)
        if settings.views and settings.refits_head:
            views = views_of(drawn, int(rng.integers(settings.views)), settings.image_size).examples
            is_viewed = rng.random(len(rows)) < 0.5
            pairs = zip(drawn.examples, views, is_viewed)
            drawn = drawn.with_examples([view if chosen else own for own, view, chosen in pairs])
        inputs = Feed(learner, drawn, settings, entry)[np.arange(len(rows))]
        learner.model.backbone = whole.starting_at("features" if images.is_features else entry)
        labels = to_device(method.task.labels[rows], learner.device)
        reseed(settings.seed, images.domains, step, purpose)
        return [Batch(inputs, labels, 0 * labels, 0 * rows)]

    gradients, terms = {}, {}
    if step > 1:
        terms = method.accumulate(learner.guide, shared, batch(step - 1, "all"), facts["images"])
        weights = messages.weights_of(shared)
        gradients = {
            n: torch.zeros_like(w) if w.grad is None else w.grad for n, w in weights.items()
        }
    messages.restore(optimizer, own)
    if step <= settings.steps:
        method.accumulate(method.guides[0], optimizer, batch(step, "own"), len(images))
        take_step(optimizer)
    losses = {name: term.item() for name, term in terms.items()}
    return messages.pack(losses, gradients=gradients, own=messages.state_of(optimizer))
