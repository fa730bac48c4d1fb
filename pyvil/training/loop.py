"""The loop that runs every method: batches, validation, averaging, selection and checkpoints."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyvil.analysis.target import Target
from pyvil.data.augmentation import augment
from pyvil.data.indexing.index import Data
from pyvil.data.views import views_of
from pyvil.errors import PyvilError, warn
from pyvil.methods.base import Method
from pyvil.methods.elbo import Terms
from pyvil.methods.learner import Batch
from pyvil.methods.shifts import Shifts
from pyvil.progress import progress
from pyvil.training.checkpoints import Checkpoint, State, assign, snapshot
from pyvil.training.feed import Feed, to_device, training_entry
from pyvil.training.inference import infer
from pyvil.training.isolation import reseed

#: Loss terms stay on the device for up to this many steps, since reading one waits for it.
_READ_EVERY = 25
#: Entries of a history row that are not terms of the loss.
NOT_TERMS = {
    "stage",
    "step",
    "loss",
    "domain_loss",
    "share_dropped",
    "val_accuracy",
    "val_nll",
    "kept",
}

Rows = list[dict[str, Any]]


def run_stage(
    method: Method, index: int, split: tuple[Data, Data], target: Target, path: Path | None
) -> Rows:
    """Train the method's learner in place, resuming from ``path``; returns the history."""
    reseed(method.settings.seed, index, "prepare")
    method.prepare()
    learner = method.learner
    method.helpers.to(learner.device)
    for group in _rate_groups(method):
        group.setdefault("initial_lr", group["lr"])
    checkpoint = Checkpoint(path, method)
    state = checkpoint.restore()
    if method.settings.steps:
        learner.closed_form = None
    if method.settings.steps and not state.finished:
        _train(method, index, split, target, checkpoint, state)
    learner.helpers |= {name: x.cpu() for name, x in method.helpers.state_dict().items()}
    return state.history


def _train(
    method: Method,
    index: int,
    split: tuple[Data, Data],
    target: Target,
    checkpoint: Checkpoint,
    state: State,
) -> None:
    s, learner = method.settings, method.learner
    learner.model.eval()
    entry = training_entry(learner, s)
    feed = Feed(learner, split[0], s, entry)
    validate = _validator(method, split[1], target, Feed(learner, split[1], s, entry))
    draw = _begin(method, feed, is_resumed=bool(state.history))
    live = learner.moving_tensors()
    validation_steps = {math.ceil(s.steps * k / s.validations) for k in range(1, s.validations + 1)}
    unread: list[Terms] = []

    whole, learner.model.backbone = learner.backbone, learner.backbone.starting_at(feed.entry)
    learner.model.train()
    with progress(method.name, s.steps, len(state.history)) as advance:
        for step in range(len(state.history) + 1, s.steps + 1):
            rng = np.random.default_rng(reseed(s.seed, index, step))
            for group in _rate_groups(method):
                group["lr"] = group["initial_lr"] * rate_factor(s.schedule, step, s.steps)
            terms = method.step(draw(rng), step / s.steps)
            unread.append({name: term.detach() for name, term in terms.items()})
            if s.average_from is not None:
                _update_average(state, live, step - int(s.average_from * s.steps))

            due = checkpoint.is_due
            if due or step in validation_steps or len(unread) == _READ_EVERY:
                _record(state.history, unread, method.name)
            if step in validation_steps:
                _select(state, live, validate, s.select)
            if due:
                checkpoint.save(state)
            advance(1)

    learner.model.backbone = whole
    assign(live, state.best or state.average or live)
    if s.refits_head:
        method.fit_sites(True)
        next(row for row in state.history if row.get("kept")).update(validate())
    _warn_of_collapse(state.history, method.name, len(target.classes))
    checkpoint.save(State(state.history, finished=True))


def _begin(method: Method, feed: Feed, is_resumed: bool) -> Callable[[np.random.Generator], Batch]:
    """Set what a stage starts from, and return what draws its batches."""
    s, learner, is_new = method.settings, method.learner, not (method.refines or is_resumed)
    if s.standardize and is_new:
        _fit_standardization(Feed(learner, feed.data, s, "features") if s.refits_head else feed)
    if feed.entry == "features":
        return partial(draw_batch, method, feed, shifts=method.fit_sites(is_new))
    if s.refits_head and not is_resumed:
        method.fit_sites(True, s.adapter_ridge)
    numbers = range(s.views if s.tuning.takes_views else 0)
    views = (views_of(feed.data, number, s.image_size) for number in numbers)
    viewed = [Feed(learner, each, s, feed.entry, keep=False) for each in views]
    return partial(draw_batch, method, feed, viewed=viewed)


def _rate_groups(method: Method) -> list[dict[str, Any]]:
    return [group for optimizer in method.optimizers for group in optimizer.param_groups]


def draw_batch(
    method: Method,
    feed: Feed,
    rng: np.random.Generator,
    shifts: Shifts | None = None,
    viewed: Sequence[Feed] = (),
) -> Batch:
    """:param viewed: feeds of views, which then stand in for every second image."""
    positions, device = method.sample(rng), method.learner.device
    inputs, domains = feed[positions], method.task.domains[positions]
    if viewed:
        rows = rng.permutation(len(positions))[::2]
        inputs[rows] = viewed[int(rng.integers(len(viewed)))][positions[rows]]
    if method.settings.augment != "none":
        inputs = augment(inputs, method.settings.augment)
    labels = to_device(method.task.labels[positions], device)
    batch = Batch(inputs, labels, to_device(domains, device), domains)
    if not shifts:
        return batch
    views = inputs + shifts.draw(len(inputs))
    return replace(batch, views=views, view_weight=shifts.priors.shift_penalty)


def rate_factor(schedule: str, step: int, steps: int) -> float:
    done = (step - 1) / steps
    if schedule == "cosine":
        return min(1.0, step / (0.05 * steps)) * (1 + math.cos(math.pi * done)) / 2
    return 0.1 if schedule == "step" and done >= 0.6 else 1.0


@torch.no_grad()
def _fit_standardization(feed: Feed) -> None:
    backbone = feed.learner.backbone.starting_at(feed.entry)
    most = 2**15 if feed.entry == "features" else 512
    positions = np.linspace(0, len(feed) - 1, min(most, len(feed))).round().astype(int)
    chunks = np.array_split(positions, math.ceil(len(positions) / 32))
    feed.learner.model.standardize.fit(torch.cat([backbone(feed[chunk]) for chunk in chunks]))


def _validator(method: Method, data: Data, target: Target, feed: Feed) -> Callable[[], dict]:
    """Scores the posterior mean, with each domain counting alike."""
    labels, domains = target.encode(data.table["label"]), data.codes("domain", data.domains)
    weights = 1 / np.bincount(domains)[domains]

    def validate() -> dict[str, float]:
        log_probs = infer(method.learner, feed, draws=0).log_probs.numpy()
        method.learner.model.train()
        is_right = target.decide(np.exp(log_probs)) == labels
        return {
            "val_accuracy": float(np.average(is_right, weights=weights)),
            "val_nll": float(np.average(-log_probs[np.arange(len(data)), labels], weights=weights)),
        }

    return validate


def _update_average(state: State, live: Terms, count: int) -> None:
    if count == 1:
        state.average = snapshot(live)
    elif count > 1:
        for name, mean in state.average.items():
            if mean.is_floating_point():
                mean.lerp_(live[name], 1 / count)


def _select(state: State, live: Terms, validate: Callable[[], dict], by: str) -> None:
    """Validate the averaged weights if there are any, and keep them if they are the best yet."""
    if state.average:
        current = snapshot(live)
        assign(live, state.average)
    row = state.history[-1]
    row |= validate()
    if not math.isfinite(row["val_nll"]):
        raise _diverged(row, "validation loss")
    score = row["val_accuracy"] if by == "accuracy" else -row["val_nll"]
    if by == "last" or state.best_score is None or score >= state.best_score:
        state.best_score, state.best = score, {} if by == "last" else snapshot(live)
        for earlier in state.history:
            earlier.pop("kept", None)
        row["kept"] = True
    if state.average:
        assign(live, current)


def _record(history: Rows, unread: list[Terms], stage: str) -> None:
    values = torch.stack([torch.stack(list(terms.values())) for terms in unread]).tolist()
    for terms, numbers in zip(unread, values):
        row = {"stage": stage, "step": len(history) + 1, **dict(zip(terms, numbers))}
        if not all(map(math.isfinite, numbers)):
            raise _diverged(row, "loss")
        history.append(row)
    unread.clear()


def _diverged(row: dict[str, Any], what: str) -> PyvilError:
    return PyvilError(
        f"the {what} of {row['stage']} is not finite at step {row['step']}; {_dominant(row)}. "
        "Lower `lr`, or the weight of that term."
    )


def _warn_of_collapse(history: Rows, stage: str, classes: int) -> None:
    kept = next(row for row in history if row.get("kept"))
    accuracy = min(kept["val_accuracy"], history[-1]["val_accuracy"])
    if accuracy <= 1.1 / classes:
        warn(
            f"{stage} reached only {accuracy:.1%} on source validation data, which is chance; "
            f"{_dominant(history[-1])}. Train for longer, or lower `lr` or the weight of that term."
        )


def _dominant(row: dict[str, Any]) -> str:
    terms = {name: value for name, value in row.items() if name not in NOT_TERMS}
    name = max(terms, key=lambda name: math.inf if math.isnan(terms[name]) else abs(terms[name]))
    return f"the largest term is {name} ({terms[name]:.3g})"
