"""From the features of a bag's images to one vector, which any head then classifies."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

#: The spreads of the background's scores that are tried. The wider, the fewer images count.
_SHARPNESS = (1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
_MOST_BACKGROUNDS, _FOLDS, _ROUNDS = 5, 5, 4
#: Added to the covariance of the standardised features.
_RIDGE = 3.0


class Pooled(NamedTuple):
    """Of some of a bag's images. Each is a mean under their attention, but for ``log_total``."""

    log_total: Tensor
    features: Tensor
    score: Tensor
    #: ``[classes]``: for which class that attention was.
    shares: Tensor


class BagPooling(nn.Module):
    """Attention over a bag's images, by their linear scores ``s`` for each class.

    The bag's vector is their mean under ``softmax(s)``, moved back until its own score is
    ``log mean exp(s)``. If one image, which may be any, decides the label, that is the bag's log
    likelihood ratio. Unlike the largest score, it does not rise with the size of a clear bag.

    With a ``sharpness`` of 0 every image counts alike. Either way, a site's shift of the images
    shifts the bag's vector, so the model of sites holds for bags as it does for images.
    """

    weight: Tensor
    bias: Tensor
    #: For each class, a move of the features that raises its score by 1.
    direction: Tensor
    #: 1 for each class that a few images can show, and 0 for the background.
    is_sought: Tensor
    sharpness: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        for name in ("weight", "direction"):
            self.register_buffer(name, torch.zeros(classes, width))
        self.register_buffer("bias", torch.zeros(classes))
        self.register_buffer("sharpness", torch.zeros(()))
        self.register_buffer("is_sought", torch.ones(classes))

    def forward(self, features: Tensor) -> Tensor:
        """From one bag's ``[images, features]`` to its ``[features]``."""
        return self.join([self.part(features)], features.new_ones(features.shape[0]).sum())

    def scores(self, features: Tensor) -> Tensor:
        """``[images, classes]``: how much each image speaks for each class.

        For the background, it is how much the image speaks against it.
        """
        scores = features @ self.weight.T + self.bias
        against = scores.masked_fill(self.is_sought == 0, -1e30).amax(1, keepdim=True)
        return scores.where(self.is_sought > 0, against)

    def part(self, features: Tensor) -> Pooled:
        """All that :meth:`join` needs of these images, so that a large bag can come in pieces."""
        scores = self.sharpness * (features @ self.weight.T + self.bias)
        sought = scores.masked_fill(self.is_sought == 0, -1e30).flatten()
        attention = sought.softmax(0).reshape(scores.shape)
        mean, score = attention.sum(1) @ features, (attention * scores).sum()
        return Pooled(sought.logsumexp(0), mean, score, attention.sum(0))

    def join(self, parts: Sequence[Pooled], images: Tensor) -> Tensor:
        """The vector of a bag of this many images."""
        log_totals, *means = (torch.stack(each) for each in zip(*parts))
        weights = log_totals.softmax(0)
        features, score, shares = (weights @ each.reshape(len(parts), -1) for each in means)
        excess = score - log_totals.logsumexp(0) + (images * self.is_sought.sum()).log()
        return features - excess / self.sharpness.clamp(min=1) * (shares @ self.direction)

    @torch.no_grad()
    def fit(self, bags: Sequence[Tensor], labels: Tensor, sites: Tensor, units: Tensor) -> None:
        """Cross-validation chooses between the mean and each background, and then the sharpness.

        That is the one at which a bag's score is its log odds, since only then does it hold for
        bags of another size.

        :param units: a number that bags share if they must stay in one fold, such as a patient's.
        """
        search = _Search(bags, labels, sites, len(self.bias))
        commonest = labels.bincount().argsort(descending=True, stable=True)[:_MOST_BACKGROUNDS]
        folds = units.unique(return_inverse=True)[1] % _FOLDS
        choices = [(-1, 0.0), *((int(c), sharp) for c in commonest for sharp in _SHARPNESS[::2])]
        best = max(choices, key=lambda c: search.area(search.validated(c[0], c[1], folds)))
        if best[1]:
            choices = [(best[0], sharp) for sharp in _SHARPNESS]
            best = min(
                choices, key=lambda c: search.loss(search.validated(c[0], c[1], folds), c[0])
            )
        weight, bias, direction = search.scorer(*best, torch.ones_like(labels, dtype=torch.bool))
        state = {"weight": weight / search.std, "direction": direction * search.std}
        state["bias"] = bias - state["weight"] @ search.mean
        state["is_sought"] = (torch.arange(len(bias)) != best[0]).float()
        self.load_state_dict(state | {"sharpness": torch.tensor(best[1])})


class _Search:
    """Discriminants of single images, of which only their bags' labels are known."""

    def __init__(self, bags: Sequence[Tensor], labels: Tensor, sites: Tensor, classes: int) -> None:
        x, self.sizes = torch.cat(list(bags)), torch.tensor([len(bag) for bag in bags])
        self.bag = torch.arange(len(bags)).repeat_interleave(self.sizes)
        self.labels, self.truth = labels, one_hot(labels, classes).float()
        variance, self.mean = torch.var_mean(x, 0, correction=0)
        self.std = (variance + 0.01 * variance.mean() + 1e-12).sqrt()
        for site in sites.unique():  # A site's shift must not pass for the class that it sees most.
            here = sites[self.bag] == site
            own = self._sums(x * here[:, None]) / self.sizes[:, None]
            present = self.truth[sites == site].sum(0)
            centres = (self.truth.T @ own)[present > 0] / present[present > 0, None]
            x[here] -= centres.mean(0)
        self.x = x / self.std
        self.covariance = self.x.T @ self.x / len(x)
        self.precision = torch.linalg.inv(self.covariance + _RIDGE * torch.eye(x.shape[1]))
        self.means = self._sums(self.x) / self.sizes[:, None]

    def scorer(self, background: int, sharpness: float, rows: Tensor) -> tuple[Tensor, ...]:
        """Each round refits to the images that the last attended to, as the EM algorithm does."""
        shares = self.truth * rows[:, None] / self.truth[rows].sum(0).clamp(min=1)
        centres = shares.T @ self.means
        usual = centres.mean(0) if background < 0 else centres[background]
        is_known = self.truth[rows].any(0) & (torch.arange(len(centres)) != background)
        for step in range(1 + _ROUNDS * bool(sharpness)):
            apart = (centres - usual) * is_known[:, None]
            weight = apart @ self.precision
            weight /= ((weight @ self.covariance * weight).sum(1, keepdim=True) + 1e-12).sqrt()
            if sharpness and step < _ROUNDS:
                own = (self.x @ weight.T).gather(1, self.labels[self.bag, None])
                attention = self._softmax(sharpness * own)[0]
                centres = shares.T @ self._sums(attention * self.x)
        direction = apart / ((weight * apart).sum(1, keepdim=True) + 1e-12)
        return weight, -weight @ usual, direction

    def validated(self, background: int, sharpness: float, folds: Tensor) -> Tensor:
        """``[bags, classes]``: each bag's scores under a fit that has not met it."""
        found = torch.zeros_like(self.truth)
        for fold in folds.unique():
            weight, bias, _ = self.scorer(background, sharpness, folds != fold)
            scores = self.x @ weight.T + bias
            if sharpness:
                scores = self._softmax(sharpness * scores)[1] - self.sizes[:, None].log()
                is_sought = torch.arange(len(bias)) != background
                scores[:, background] = -scores[:, is_sought].logsumexp(1)
            else:
                scores = self._sums(scores) / self.sizes[:, None]
            found[folds == fold] = scores[folds == fold]
        return found

    def loss(self, found: Tensor, background: int) -> float:
        """Of those scores as the log odds of the background, under the best of some offsets."""
        odds, truth = found[:, background], self.truth[:, background]
        shifted = odds - torch.linspace(float(odds.min()), float(odds.max()), 200)[:, None]
        losses = nn.functional.softplus(shifted) - truth * shifted
        return losses.mean(1).min().item()

    def area(self, found: Tensor) -> float:
        """The mean AUROC of the classes."""
        pairs = [
            (each[is_own > 0], each[is_own == 0]) for each, is_own in zip(found.T, self.truth.T)
        ]
        areas = [(own[:, None] > rest).float().mean() for own, rest in pairs]
        return torch.stack(areas).nanmean().item()

    def _sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.sizes), values.shape[1]).index_add_(0, self.bag, values)

    def _softmax(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Within each bag, and the logarithm of what it divides by."""
        peak = torch.segment_reduce(scores, "max", lengths=self.sizes)
        log_total = peak + self._sums((scores - peak[self.bag]).exp()).log()
        return (scores - log_total[self.bag]).exp(), log_total
