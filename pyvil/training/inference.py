"""The posterior predictive: an average over seeded weight draws, in bounded memory.

It is plain torch and changes nothing that it is given, so threads may share a network.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyvil.errors import PyvilError
from pyvil.methods.learner import Learner
from pyvil.models.backbones.acceleration import for_inference
from pyvil.models.classifier import Network
from pyvil.progress import progress
from pyvil.training.feed import Feed, probe_image

#: Below this many images, preparing the faster backbone costs more than it saves.
_WORTH_FOLDING = 64
_MOST_VALUES = 2**23


class Outputs(NamedTuple):
    """On the CPU, a row per image. ``embedding`` is the posterior mean's, ``z`` a draw's."""

    log_probs: Tensor
    mutual_information: Tensor
    embedding: Tensor
    z: Tensor
    draws: Tensor | None = None
    #: For bags, as :class:`Feed` has it.
    evidence: Tensor | None = None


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
    learner: Learner, feed: Feed, draws: int, seed: int = 0, keep_draws: bool = False
) -> Outputs:
    """A backbone with point weights runs once, however many draws the head takes."""
    run_once = feed.entry == "features" or not learner.has_bayesian_backbone
    with progress("Predicting", len(feed) * (1 if run_once else draws + 1)) as advance:

        def embed(network: Network) -> Tensor:
            backbone, parts = network.backbone.eval().starting_at(feed.entry), []
            # In bf16, folding changes the rounding, which must not depend on the batch.
            folds = len(feed) >= _WORTH_FOLDING or backbone.autocast
            if run_once and feed.entry == "pixels" and folds:
                backbone = for_inference(backbone, probe_image(feed.settings, learner.device))
            for batch in feed.batches():
                parts.append(network.standardize(backbone(batch)))
                advance(len(batch))
            return torch.cat(parts)

        at_mean = embed(learner.model.at(learner.guide.median()))
        embed_again = None if run_once or not draws else embed
        outputs = read_out(learner, at_mean, draws, seed, keep_draws, embed_again)
        return outputs._replace(evidence=feed.evidence)


@torch.no_grad()
def read_out(
    learner: Learner,
    embeddings: Tensor,
    draws: int,
    seed: int = 0,
    keep_draws: bool = False,
    embed_again: Callable[[Network], Tensor] | None = None,
) -> Outputs:
    """From embeddings to outputs. A Bayesian backbone must ``embed_again`` for each draw."""
    first_z: list[Tensor] = []
    kept: list[Tensor] = []

    def each_draw() -> Iterator[Tensor]:
        for index, weights in enumerate(_stacked(learner, draws, seed, len(embeddings))):
            network = learner.model.at(weights)
            network.classify.eval()
            x = embed_again(network) if embed_again else embeddings.to(learner.device)
            logits, z = zip(*map(network.read_out, x.split(4096)))
            log_probs = torch.cat(logits, -2).log_softmax(-1)
            log_probs = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(0)
            if not index:
                first_z.extend(part[0] if part.dim() == 3 else part for part in z)
            if keep_draws:
                kept.extend(log_probs.exp().cpu())
            yield log_probs

    outputs = [*average_draws(each_draw()), embeddings, torch.cat(first_z)]
    return Outputs._make([*(x.cpu() for x in outputs), torch.stack(kept) if kept else None, None])


def _stacked(learner: Learner, draws: int, seed: int, images: int) -> Iterator[dict[str, Tensor]]:
    """The draws; those of a linear head come several at a time, as in a plate."""
    each = learner.draws(draws, seed)
    if not draws or not learner.model.linear or learner.has_bayesian_backbone:
        yield from each
        return
    values = (images + len(learner.model.standardize.mean)) * learner.model.num_classes
    while batch := list(itertools.islice(each, 1 + _MOST_VALUES // values)):
        yield {name: torch.stack([draw[name] for draw in batch]).unsqueeze(1) for name in batch[0]}


def average_draws(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """The log of the mean probability, and the mutual information, in steps that ONNX has.

    :param batches: log-probabilities ``[draws, images, classes]``, a few draws at a time.
    """
    totals: list[Tensor] = []
    count, entropy_total = 0, torch.zeros(())
    for batch in batches:
        count, entropy_total = count + len(batch), entropy_total + _entropy(batch).sum(0)
        terms = torch.cat([*totals, batch])
        peak = terms.amax(0, keepdim=True)
        totals = [peak + (terms - peak).exp().sum(0, keepdim=True).log()]
    log_probs = totals[0][0] - math.log(count)
    return log_probs, (_entropy(log_probs) - entropy_total / count).clamp(min=0)


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(-1)
