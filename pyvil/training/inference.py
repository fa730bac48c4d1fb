"""The posterior predictive: an average over seeded weight draws, in bounded memory.

It is plain torch and changes nothing that it is given, so threads may share a network.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyvil.errors import PyvilError
from pyvil.methods.learner import Learner
from pyvil.models.backbones.acceleration import for_inference
from pyvil.models.sites import SiteEffect
from pyvil.progress import progress
from pyvil.training.feed import Feed, probe_image

#: Below this many images, preparing the faster backbone costs more than it saves.
_WORTH_FOLDING = 64


class Outputs(NamedTuple):
    """On the CPU, a row per image. ``embedding`` and ``z`` are those of the first draw."""

    log_probs: Tensor
    mutual_information: Tensor
    embedding: Tensor
    z: Tensor
    draws: Tensor | None = None


def count_draws(learner: Learner, draws: int | None) -> int:
    """How many draws to average; 0 stands for one pass at the posterior mean."""
    if draws is not None and not 0 <= draws <= 10**5:
        raise PyvilError(f"draws is {draws}; it must be from 0, for the posterior mean, to 100,000")
    if not learner.guide.gaussian().scale:
        return 0
    default = 4 if learner.has_bayesian_backbone else 32
    return default if draws is None else draws


@torch.no_grad()
def infer(
    learner: Learner,
    feed: Feed,
    draws: int,
    seed: int = 0,
    keep_draws: bool = False,
    effect: SiteEffect | None = None,
) -> Outputs:
    """A backbone with point weights runs once, however many draws the head takes."""
    passes, each_draw = max(draws, 1), []
    run_once = feed.entry == "features" or not learner.has_bayesian_backbone
    effect = effect and effect.to(learner.device)
    with progress("Predicting", len(feed) * (1 if run_once else passes)) as advance:

        def embed(network: Any) -> Iterator[Tensor]:
            backbone = network.backbone.starting_at(feed.entry)
            # In bf16, folding changes the rounding, which must not depend on the batch.
            folds = len(feed) >= _WORTH_FOLDING or backbone.autocast
            if run_once and feed.entry == "pixels" and folds:
                backbone = for_inference(backbone, probe_image(feed.settings, learner.device))
            for batch in feed.batches():
                yield network.standardize(backbone(batch))
                advance(len(batch))

        for index, weights in enumerate(learner.draws(draws, seed)):
            network = learner.model.at(weights)
            if index == 0 or not run_once:
                embeddings = torch.cat(list(embed(network.eval()))).split(4096)
            columns: list[tuple[Tensor, ...]] = []
            for embedding in embeddings:
                z = network.represent(embedding - effect.shift if effect else embedding)
                logits = network.classify(z)
                log_p = (effect.adjust(logits, embedding) if effect else logits).log_softmax(-1)
                columns.append((log_p,) if index else (log_p, embedding, z))
            log_p, *first_draw = map(torch.cat, zip(*columns))
            each_draw += [log_p.exp().cpu()] if keep_draws else []
            if index == 0:
                log_total, entropy_total, kept = log_p, entropy(log_p), first_draw
            else:
                log_total, entropy_total = (
                    log_total.logaddexp(log_p),
                    entropy_total + entropy(log_p),
                )

    log_probs = log_total - math.log(passes)
    information = (entropy(log_probs) - entropy_total / passes).clamp(min=0)
    outputs = Outputs(*(tensor.cpu() for tensor in [log_probs, information, *kept]))
    return outputs._replace(draws=torch.stack(each_draw)) if keep_draws else outputs


def entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp()).sum(-1)
