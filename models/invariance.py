"""VIL's invariance KLs, exact and without a tensor of pairs.

Each averages ``KL(source ‖ target)`` over the images of the source's class in another domain,
then over those domains (Eq. 7), then over sources and weight draws. Every KL here is linear in
a few statistics of the target, so it is enough to average those.
"""

import torch
from torch import Tensor


class Pairs:
    """Who is compared with whom in a batch.

    :param sources: only this many leading images act as sources, as in the paper's episodes.
        By default all do. An image whose class is in no other domain of the batch is left out.
    """

    def __init__(self, labels: Tensor, domains: Tensor, sources: int | None = None) -> None:
        self.label = _compact(labels)
        self.cell = _compact(self.label * len(labels) + _compact(domains))
        ones = torch.ones(len(labels), 1, device=labels.device)
        self.cell_size = _totals(ones, self.cell)
        other_domains = _totals(1 / self.cell_size, self.label).round() - 1
        self.other_domains = other_domains.clamp(min=1)
        is_source = other_domains[:, 0] > 0
        if sources is not None:
            is_source[sources:] = False
        self.source_weight = is_source / is_source.sum().clamp(min=1)

    def class_mean(self, values: Tensor) -> Tensor:
        """For each image, the mean of ``[..., images, k]`` over its class, domain by domain."""
        return _totals(values / self.cell_size, self.label) / (self.other_domains + 1)

    def cell_mean(self, values: Tensor) -> Tensor:
        """For each image, the mean of ``[..., images, k]`` over its class in its own domain."""
        return _totals(values / self.cell_size, self.cell)

    def target_mean(self, values: Tensor) -> Tensor:
        """For each image, the mean of ``[..., images, k]`` over its targets."""
        share = values / self.cell_size
        return (_totals(share, self.label) - _totals(share, self.cell)) / self.other_domains

    def source_mean(self, values: Tensor) -> Tensor:
        """The mean of ``[..., images]`` over sources and all leading dimensions."""
        return (values * self.source_weight).sum(-1).mean()


def categorical_invariance(logits: Tensor, pairs: Pairs) -> Tensor:
    """I(ψ) of Eq. 10: the KL between predictions ``[*draws, images, classes]``, draw by draw."""
    log_p = logits.log_softmax(-1)
    return pairs.source_mean((log_p.exp() * (log_p - pairs.target_mean(log_p))).sum(-1))


def class_mean_invariance(logits: Tensor, pairs: Pairs) -> Tensor:
    """I(ψ) between the domains' mean logits for a class, which leaves out what images differ by."""
    return categorical_invariance(pairs.cell_mean(logits), pairs)


def bernoulli_invariance(logits: Tensor, pairs: Pairs) -> Tensor:
    """I(ψ) as the authors computed it: a sum of per-class Bernoulli KLs.

    Logits are first divided by their range, which also keeps the probabilities away from 0 and 1,
    and the probabilities are averaged over draws.
    """
    spread = logits.amax(-1, keepdim=True) - logits.amin(-1, keepdim=True)
    p = (logits / spread.clamp(min=1e-6)).softmax(-1).reshape(-1, *logits.shape[-2:]).mean(0)
    p = torch.cat([p, 1 - p], dim=-1)
    return pairs.source_mean((p * (p.log() - pairs.target_mean(p.log()))).sum(-1))


def view_invariance(logits: Tensor, shifted: Tensor) -> Tensor:
    """The variance over classes of what a view changes in the logits, averaged.

    Around a uniform prediction it is about twice I(ψ) between an image and its view. Unlike that
    KL, it does not vanish where the model is sure, which is where a new site does harm.
    """
    return (logits - shifted).var(-1).mean()


def gaussian_invariance(mean: Tensor, variance: Tensor, pairs: Pairs) -> Tensor:
    """I(φ) of Eq. 11: the KL between activations ``[*draws, images, units]``, per unit."""
    # A shift common to a class changes no KL, and spares the expanded square from cancelling.
    mean = mean - pairs.class_mean(mean.detach())
    log_variance, precision = variance.log(), variance.reciprocal()
    weighted = mean * precision
    twice_kl = (
        pairs.target_mean(log_variance + mean * weighted)
        + pairs.target_mean(precision) * (variance + mean.square())
        - 2 * pairs.target_mean(weighted) * mean
        - log_variance
    )
    return pairs.source_mean(0.5 * (twice_kl.mean(-1) - 1))


def _compact(keys: Tensor) -> Tensor:
    """Equal keys get equal ids below ``len(keys)``. Unlike ``unique``, it never waits for a GPU."""
    return torch.searchsorted(keys.sort().values, keys.contiguous())


def _totals(values: Tensor, group: Tensor) -> Tensor:
    """For each image, the sum of ``[..., images, k]`` over its group."""
    return torch.zeros_like(values).index_add_(-2, group, values).index_select(-2, group)
