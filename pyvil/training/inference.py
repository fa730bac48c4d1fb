"""The posterior predictive: an average over seeded weight draws, in bounded memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from pyro import poutine
from torch import Tensor

from pyvil.guides import MeanFieldGuide
from pyvil.methods.learner import Learner
from pyvil.models.acceleration import for_inference
from pyvil.progress import progress
from pyvil.training.feed import Feed
from pyvil.training.isolation import isolated

#: Below this many images, preparing the faster backbone costs more than it saves.
_WORTH_FOLDING = 64


class Outputs(NamedTuple):
    """On the CPU, a row per image. ``embedding`` and ``z`` are those of the first draw."""

    log_probs: Tensor
    mutual_information: Tensor
    embedding: Tensor
    z: Tensor


def count_draws(learner: Learner, draws: int | None) -> int:
    """How many draws to average; 0 stands for one pass at the posterior mean."""
    if not learner.guide.sites:
        return 0
    default = 4 if learner.has_bayesian_backbone else 32
    return default if draws is None else draws


def weight_draws(guide: MeanFieldGuide, draws: int, seed: int) -> Iterator[dict[str, Tensor]]:
    """One draw at a time, the same on every device; or the mean alone if ``draws`` is 0."""
    if not draws:
        yield guide.median()
    generator = torch.Generator().manual_seed(seed)
    moments = {name: (loc.detach(), s.detach()) for name, (loc, s) in guide.moments().items()}
    for _ in range(draws):
        yield {
            name: loc.addcmul(scale, torch.randn(loc.shape, generator=generator).to(loc.device))
            for name, (loc, scale) in sorted(moments.items())
        }


@torch.no_grad()
def infer(learner: Learner, feed: Feed, draws: int, seed: int = 0) -> Outputs:
    """A backbone with point weights runs once, however many draws the head takes."""
    model, passes = learner.model.eval(), max(draws, 1)
    run_once = feed.entry != "features" and not learner.has_bayesian_backbone
    total = len(feed) * (1 if run_once else passes)
    with isolated(), progress("Predicting", total) as advance:

        def batches() -> Iterator[Tensor]:
            for batch in feed.batches():
                yield batch
                advance(len(batch))

        if run_once:
            with learner.backbone.entered_at(feed.entry):
                is_long = feed.entry == "pixels" and len(feed) >= _WORTH_FOLDING
                backbone = (
                    for_inference(learner.backbone, next(feed.batches())[:1])
                    if is_long
                    else learner.backbone
                )
                features = torch.cat([backbone(batch) for batch in batches()]).split(4096)

        for index, weights in enumerate(weight_draws(learner.guide, draws, seed)):
            entry = "features" if run_once else feed.entry
            columns: list[tuple[Tensor, ...]] = []
            with poutine.condition(data=weights), learner.backbone.entered_at(entry):
                for batch in features if run_once else batches():
                    embedding = model.embed(batch)
                    z, _ = model.represent(embedding)
                    log_p = model.classify(z).log_softmax(-1)
                    columns.append((log_p,) if index else (log_p, embedding, z))
            log_p, *first_draw = map(torch.cat, zip(*columns))
            if index == 0:
                log_total, entropy_total, kept = log_p, entropy(log_p), first_draw
            else:
                log_total, entropy_total = (
                    log_total.logaddexp(log_p),
                    entropy_total + entropy(log_p),
                )

    log_probs = log_total - math.log(passes)
    information = (entropy(log_probs) - entropy_total / passes).clamp(min=0)
    return Outputs(*(tensor.cpu() for tensor in [log_probs, information, *kept]))


def entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp()).sum(-1)
