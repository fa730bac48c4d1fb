"""The centre's part in a federation, over any transport: the summaries, and then PTG's rounds.

In a round each site steps its own guide, and the centre aggregates those (PTG, Algorithm 1). The
step on the merged batch takes the mean of the sites' gradients, which come with their next reply.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError

from pyvil.consortium import messages
from pyvil.consortium.combine import combine, total_of
from pyvil.consortium.summary_file import SiteSummary
from pyvil.errors import PyvilError, listing
from pyvil.files import fingerprint
from pyvil.guides import aggregate
from pyvil.methods.base import take_step
from pyvil.methods.learner import Task
from pyvil.methods.ptg import PTG
from pyvil.models.sites import SiteModel, Summary
from pyvil.progress import say
from pyvil.runs.chain import Chain
from pyvil.runs.folder import RunFolder
from pyvil.runs.run import Run
from pyvil.runs.simulation import simulated_sources
from pyvil.runs.storage import load, store
from pyvil.settings import FEATURE_SETTINGS
from pyvil.training.checkpoints import CHECKPOINT, Checkpoint
from pyvil.training.config import Config
from pyvil.training.isolation import isolated
from pyvil.training.options import refuse_ignored, refuse_other_settings

#: Sends each named site its request, and returns their replies.
Exchange = Callable[[Mapping[str, bytes]], Mapping[str, bytes]]
ROUND_SETTINGS = ("refine_scope", "alpha", "lr", "batch_size", "delta", "moped_kl")


def check_job(sites: Sequence[str], rounds: int, settings: Mapping[str, Any]) -> None:
    """Refuse what would otherwise fail only after every site has worked."""
    if len(set(sites)) < len(sites) or len(sites) < 2:
        raise PyvilError(f"a federation needs two sites or more, named apart, not {listing(sites)}")
    if rounds < 0:
        raise PyvilError(f"rounds is {rounds}; it must be 0, for the summaries alone, or more")
    known = [name for name in FEATURE_SETTINGS if name != "device"]
    if rounds:
        known += ROUND_SETTINGS
    refuse_other_settings(settings, known, f"a federation of {rounds} rounds")
    first = Config.resolve(_of_features(settings) | {"method": "discriminant"})
    if rounds:
        _with_rounds(first, rounds, settings)


def coordinate(
    exchange: Exchange,
    sites: Sequence[str],
    out: Path,
    rounds: int,
    settings: Mapping[str, Any],
    overwrite: bool = False,
) -> Run:
    """Make the run in ``out``. The same call goes on from the last round that was finished."""
    rewrites = rounds and settings.get("refine_scope") != "adapters"
    request = messages.pack(
        {"kind": "summary", "settings": _of_features(settings), "rewrites": bool(rewrites)}
    )
    summaries = _summaries(exchange(dict.fromkeys(sites, request)))
    start, folder = (
        combine(*summaries, backbone=settings.get("backbone")),
        RunFolder(out, overwrite),
    )
    say(f"Combined the summaries of {listing(start.sources)}")
    if not rounds:
        return store(start, folder)
    config = _with_rounds(start.record.config, rounds, settings)
    # The rounds are part of combining: nobody holds the run that they start from.
    chain = Chain((replace(start.record.chain.steps[0], config=config),))
    with folder.claimed(chain) as is_finished:
        if not is_finished:
            checkpoint = folder.work / fingerprint(chain.to_json()) / CHECKPOINT
            run = _refined(exchange, start, config, checkpoint, settings.get("backbone"))
            folder.publish(run.predictor, replace(run.record, chain=chain))
    return load(out)


def _of_features(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in ROUND_SETTINGS}


def _with_rounds(first: Config, rounds: int, settings: Mapping[str, Any]) -> Config:
    own = {name: value for name, value in settings.items() if name in ROUND_SETTINGS}
    own.setdefault("refine_scope", "last" if first.settings.backbone else "none")
    if own["refine_scope"] == "adapters":  # They start from nothing, so the rounds are no refining.
        own.setdefault("alpha", 1.0)
    config = first.then("ptg", own | {"refine_steps": rounds, "bayesian_steps": 0})
    refuse_ignored([config])
    return config


def _summaries(replies: Mapping[str, bytes]) -> list[SiteSummary]:
    found = {site: SiteSummary.from_bytes(reply, f"of {site}") for site, reply in replies.items()}
    for site, summary in found.items():
        if summary.header.sites != [site]:
            raise PyvilError(f"the site {site} sent a summary of {listing(summary.header.sites)}")
    return [replace(summary, name=f"the summary of {site}") for site, summary in found.items()]


def _refined(exchange: Exchange, start: Run, config: Config, path: Path, backbone: Any) -> Run:
    sources, sites = start.predictor.sources, start.sources
    assert sources is not None
    first = sources.model
    counts = first.summary.counts.long().numpy()
    domains, labels = (each.ravel().repeat(counts.ravel()) for each in np.indices(counts.shape))
    facts = {"config": config.to_json(), "classes": start.classes, "sites": len(sites)}
    facts |= {"images": len(labels), "backbone": backbone}

    def summary_now() -> Summary:
        request = messages.pack(
            facts | {"kind": "features"}, shared=messages.shared_tensors(method)
        )
        return total_of(_summaries(exchange(dict.fromkeys(sites, request))))[0]

    with isolated():
        learner = copy.deepcopy(start.predictor.learner.at_site(None))
        task = Task(labels, domains, sites, summary=lambda settings: first.summary)
        method = messages.ptg_over(learner, config, task)
        if method.settings.refits_head:
            method.fit_sites(True, method.settings.adapter_ridge)
        checkpoint = Checkpoint(path, method)
        state, rounds = checkpoint.restore(), method.settings.steps
        # The first row stands for the first exchange, which ends no round.
        for step in range(len(state.history) + 1, rounds + 2):
            state.history.append(_round(exchange, method, facts | {"kind": "round", "step": step}))
            checkpoint.save(state)
            if step > 1:
                say("Round {step} of {0}: NLL {nll:.3f}".format(rounds, **state.history[-1]))
    if learner.backbone.trained:  # The features have moved, and `adapt` needs to know where to.
        method.task = replace(task, summary=lambda settings: summary_now())
        if method.settings.refits_head and (shifts := method.fit_sites(True)):
            sources = simulated_sources(shifts, method.settings.val_fraction)
        else:
            model = SiteModel.fit(summary_now(), first.priors, first.members)
            sources = replace(sources, model=model)
    learner = sources.at_unseen_site(learner, is_bayesian=True)
    learner.model.eval()
    predictor = replace(start.predictor, learner=learner, settings=config.settings, sources=sources)
    history = pd.DataFrame(state.history[1:])
    return Run(predictor, replace(start.record, weights=learner.digest(), history=history))


def _round(exchange: Exchange, method: PTG, facts: dict[str, Any]) -> dict[str, Any]:
    """One exchange: it ends the round before ``facts["step"]``, and begins that one."""
    shared, *others = method.optimizers
    own, tensors = dict(zip(method.task.domain_names, others)), messages.shared_tensors(method)
    replies = exchange(
        {s: messages.pack(facts, shared=tensors, own=messages.state_of(o)) for s, o in own.items()}
    )
    weights = messages.weights_of(shared) if facts["step"] > 1 else {}
    losses, groups = zip(*(_checked(s, replies[s], weights, o) for s, o in own.items()))
    for name, weight in weights.items():
        weight.grad = torch.stack([each["gradients"][name] for each in groups]).mean(0).to(weight)
    take_step(shared)
    if facts["step"] <= method.settings.steps:
        for optimizer, each in zip(others, groups):
            messages.restore(optimizer, each["own"])
        aggregate(method.guides, out=method.learner.guide)
    return {"stage": "ptg", "step": facts["step"] - 1} | pd.DataFrame(losses).mean().to_dict()


def _checked(
    site: str, reply: bytes, shared: messages.Tensors, own: torch.optim.Optimizer
) -> tuple[dict[str, Any], dict[str, messages.Tensors]]:
    try:
        losses, groups = messages.unpack(reply)
        for name, expected in {"gradients": shared, "own": messages.weights_of(own)}.items():
            if any(groups[name][key].shape != weight.shape for key, weight in expected.items()):
                raise ValueError("it is of another network")
        if not all(x.isfinite().all() for group in groups.values() for x in group.values()):
            raise ValueError("it is not finite; lower `lr`")
    except (KeyError, SafetensorError, ValueError) as error:
        raise PyvilError(f"cannot use the reply of the site {site}: {error}") from error
    return losses, groups
