"""What a linear probe on the sources' embeddings shows: a forecast, and doubtful labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyvil.analysis.calibration import fit_temperature
from pyvil.analysis.metrics import group_codes
from pyvil.models.discriminant import Discriminant, leave_one_out

_FOLDS, _MOST_FITTED, _MOST_LISTED = 5, 5000, 200
#: A label is doubtful if the probe finds another class this many times as likely.
_ODDS = 10.0


@dataclass(frozen=True)
class Forecast:
    """The accuracy to expect at a new site: that on each source when it was left out."""

    accuracies: dict[str, float]
    #: ``probe``; ``fine-tuned``, if its backbone had seen every source; or ``retraining``,
    #: if the whole model was trained again without each source.
    basis: str = "probe"

    @classmethod
    def of(
        cls, embeddings: Tensor, labels: Tensor, domains: Tensor, names: Sequence[str]
    ) -> "Forecast | None":
        """From a probe fitted without each domain in turn; ``None`` if there is only one."""
        accuracies = {}
        for rows, probe in leave_one_out(embeddings, labels, domains, int(labels.max()) + 1):
            correct = probe(embeddings[rows]).argmax(1) == labels[rows]
            accuracies[names[int(domains[rows[0]])]] = correct.double().mean().item()
        return cls(accuracies) if accuracies else None

    @property
    def range(self) -> dict[str, float]:
        """The ``low``, the mean as ``estimate``, and the ``high``."""
        values = list(self.accuracies.values())
        return {"low": min(values), "estimate": float(np.mean(values)), "high": max(values)}

    def __str__(self) -> str:
        low, _, high = self.range.values()
        scorer = "the model" if self.basis == "retraining" else "a linear probe"
        caveat = "A new site may fall outside that range."
        if self.basis == "fine-tuned":
            caveat = "Expect less at a new site, since the backbone was trained on every source."
        return (
            f"With each source left out in turn, {scorer} scored {low:.0%} to {high:.0%} on it. "
            f"{caveat}"
        )


def doubtful_labels(
    embeddings: Tensor, labels: Tensor, domains: Tensor, groups: Any
) -> list[tuple[int, int, float]]:
    """Images that a cross-validated probe firmly puts in another class, most doubtful first.

    Each is given as its row, that class's index and that class's probability.
    """
    rng, codes, classes = np.random.default_rng(0), group_codes(groups), int(labels.max()) + 1
    folds = rng.permutation(codes.max() + 1)[codes] % _FOLDS
    logits = torch.zeros(len(labels), classes)
    for fold in np.unique(folds) if codes.max() else ():
        rest, rows = rng.permutation(np.flatnonzero(folds != fold))[:_MOST_FITTED], folds == fold
        probe = Discriminant.fit(embeddings[rest], labels[rest], domains[rest], classes)
        # An image whose class the probe never met is not evidence against its label.
        logits[rows] = probe(embeddings[rows]) * probe.known[labels[rows], None]
    log_probs = (logits / fit_temperature(logits, labels)).log_softmax(1)
    best, likely = log_probs.max(1)
    log_odds = best - log_probs[torch.arange(len(labels)), labels]
    order = log_odds.argsort(descending=True)[:_MOST_LISTED]
    order = order[log_odds[order] > np.log(_ODDS)]
    return list(zip(order.tolist(), likely[order].tolist(), best[order].exp().tolist()))
