"""The posterior predictive: an average over seeded weight draws, in bounded memory.

It is plain torch and changes nothing that it is given, so threads may share a network.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyvil.errors import PyvilError
from pyvil.guides.gaussian import Weights
from pyvil.methods.learner import Learner
from pyvil.models.backbones.acceleration import for_inference
from pyvil.models.backbones.backbone import Entry
from pyvil.models.classifier import Network
from pyvil.progress import progress
from pyvil.training.feed import Feed, probe_image

#: Below this many images, preparing the faster backbone costs more than it saves.
_WORTH_FOLDING = 64
_MOST_VALUES = 2**23
#: The usual number of draws, and that where each takes a pass of the backbone.
_DRAWS, _DEAR_DRAWS = 32, 4
#: The trunk's activations are held for so many batches at a time, while each draw reads them.
_HELD_BATCHES = 8

Batches = Callable[[], Iterable[Tensor]]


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
    if draws is not None:
        return draws
    return _DRAWS if learner.count_passes(_DRAWS) < _DRAWS else _DEAR_DRAWS


@torch.no_grad()
def infer(
    learner: Learner, feed: Feed, draws: int, seed: int = 0, keep_draws: bool = False
) -> Outputs:
    """A backbone with point weights runs once, however many draws the head takes.

    So does the trunk of one with adapters.
    """
    run_once = feed.entry == "features" or not (draws and learner.has_bayesian_backbone)
    passes = 1 if run_once else learner.count_passes(draws) + 1
    at_mean = learner.model.at(learner.guide.median())
    with progress("Predicting", len(feed) * passes) as advance:

        def embed(batches: Batches, entry: Entry, network: Network) -> Tensor:
            backbone, parts = network.backbone.eval().starting_at(entry), []
            # In bf16, folding changes the rounding, which must not depend on the batch.
            folds = len(feed) >= _WORTH_FOLDING or backbone.autocast
            if entry == "pixels" and folds and not learner.has_bayesian_backbone:
                backbone = for_inference(backbone, probe_image(feed.settings, learner.device))
            for batch in batches():
                parts.append(network.standardize(backbone(batch)))
                advance(len(batch))
            return torch.cat(parts)

        def outputs_of(batches: Batches, entry: Entry) -> Outputs:
            again = partial(embed, batches, entry)
            options = draws, seed, keep_draws, None if run_once else again
            return read_out(learner, again(at_mean), *options)

        if run_once or not learner.backbone.is_cut:
            return outputs_of(feed.batches, feed.entry)._replace(evidence=feed.evidence)
        tails, parts = feed.batches(), []
        if feed.entry == "pixels":
            tails = map(at_mean.backbone.eval().trunk, tails)
        while held := list(itertools.islice(tails, _HELD_BATCHES)):
            parts.append(outputs_of(held.__iter__, "tail"))
        rows, each_draw = zip(*((part[:4], part.draws) for part in parts))
        kept = torch.cat(each_draw, 1) if keep_draws else None
        return Outputs._make([*map(torch.cat, zip(*rows)), kept, None])


@torch.no_grad()
def read_out(
    learner: Learner,
    embeddings: Tensor,
    draws: int,
    seed: int = 0,
    keep_draws: bool = False,
    embed_again: Callable[[Network], Tensor] | None = None,
) -> Outputs:
    """From embeddings to outputs. A Bayesian backbone must ``embed_again`` for each pass."""
    first_z: list[Tensor] = []
    kept: list[Tensor] = []

    def each_network() -> Iterator[tuple[Network, Tensor]]:
        for group in learner.passes(draws, seed):
            x = None if embed_again else embeddings.to(learner.device)
            for weights in _stacked(learner, group, len(embeddings)) if draws else group:
                network = learner.model.at(weights)
                network.classify.eval()
                if x is None and embed_again:
                    x = embed_again(network)
                yield network, cast(Tensor, x)

    def each_draw() -> Iterator[Tensor]:
        for index, (network, x) in enumerate(each_network()):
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


def _stacked(learner: Learner, draws: Iterator[Weights], images: int) -> Iterator[Weights]:
    """Those of a linear head come several at a time."""
    if not learner.model.linear:
        yield from draws
        return
    values = (images + len(learner.model.standardize.mean)) * learner.model.num_classes
    while batch := list(itertools.islice(draws, 1 + _MOST_VALUES // values)):
        yield in_plate(batch)


def in_plate(draws: list[Weights]) -> Weights:
    """Draws that share the backbone's weights, as one whose head has a dimension for them."""
    head = [name for name in draws[0] if not name.startswith("backbone.")]
    return draws[0] | {n: torch.stack([draw[n] for draw in draws]).unsqueeze(1) for n in head}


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
