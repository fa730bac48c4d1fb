"""Fitting a :class:`BagPooling` to images of which only their bags' labels are known."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from .bag_pooling import BagPooling
from .sites.blocks import blockwise

_MOST_BACKGROUNDS, _FOLDS, _ROUNDS = 5, 5, 6
#: Added to the covariance of the standardised features.
_RIDGE = 1.0
#: While a discriminant is fitted, an image's attention goes by this times its standardised score.
_SHARPNESS = 3.0
#: In nats: what the data must show before the simpler account of them is given up.
_MARGIN = 3.0
#: A new site shifts all of a bag's images at once, however alike the sources are.
_MOST_WORTH = 50.0
#: A direction in which the classes differ by less than this share of the most is taken for noise.
_COLLINEAR = 0.03


class _Story(NamedTuple):
    """How a bag's label follows from its images."""

    background: int
    attends: bool
    #: Whether the search starts from each bag's most unusual image. A large bag's mean hides it.
    from_unusual: bool = False


@torch.no_grad()
def fit_pooling(
    bags: Sequence[Tensor],
    labels: Tensor,
    sites: Tensor,
    units: Tensor,
    classes: int,
    members: Sequence[int] = (),
    is_ordered: bool = False,
) -> BagPooling:
    """Cross-validation chooses the story, and gives the scores their scale.

    :param units: a number that bags share if they must stay in one fold, such as a patient's.
    :param members: as for the model of sites.
    """
    search = _Search(bags, labels, sites, classes, members)
    validated = search.validated(units.unique(return_inverse=True)[1] % _FOLDS)
    worth, truth = search.worth, search.truth
    losses = {s: rescaled(search.ratios(s, z, worth)[0], truth)[0] for s, z in validated.items()}
    story = min(losses, key=lambda each: losses[each] + _MARGIN * each.attends)
    everything = torch.ones_like(labels, dtype=torch.bool)
    weight, bias, apart = search.discriminant(story, everything, *search.noise(everything))
    _, slope, intercept = search.ratios(story, validated[story], worth)
    weight, bias = slope[:, None] * weight, slope * bias + intercept
    direction = torch.linalg.pinv(apart @ weight.T, rtol=_COLLINEAR) @ apart

    # Where the classes lie along a line, no point near them is equally far from all.
    neutral = -bias @ direction
    is_near = (weight @ neutral + bias).norm() < 0.1 * bias.norm()
    if story.attends or (classes > 2 and (is_ordered or not is_near)):
        worth = 0.0
    # Bags that are easily told apart say little of the scale, so the story's own usually stands.
    ratios = search.ratios(story, validated[story], worth)[0]
    loss, gain, offsets = rescaled(ratios, truth)
    if _loss(ratios, truth) < loss + math.log(len(labels)):  # Schwarz's criterion.
        gain, offsets = torch.ones(()), torch.zeros(classes)

    state = {"weight": weight / search.std, "direction": direction * search.std}
    state |= {"bias": bias - state["weight"] @ search.mean, "offsets": offsets}
    state |= {"neutral": neutral * search.std + search.mean, "gain": gain * (worth or 1)}
    state |= {"attends": torch.tensor(story.attends), "worth": torch.tensor(worth)}
    pooling = BagPooling(len(search.mean), classes)
    pooling.load_state_dict(state | {"is_sought": torch.arange(classes) != story.background})
    return pooling


class _Search:
    """The images, standardised and with their sites' shifts removed."""

    def __init__(
        self,
        bags: Sequence[Tensor],
        labels: Tensor,
        sites: Tensor,
        classes: int,
        members: Sequence[int],
    ) -> None:
        x, self.sizes = torch.cat(list(bags)), torch.tensor([len(bag) for bag in bags])
        self.bag = torch.arange(len(bags)).repeat_interleave(self.sizes)
        self.labels, self.truth = labels, one_hot(labels, classes).float()
        self.members = tuple(members) or x.shape[1:]
        variance, self.mean = torch.var_mean(x, 0, correction=0)
        self.std = (variance + 0.01 * variance.mean() + 1e-12).sqrt()
        x = x.sub_(self.mean).div_(self.std)
        means = self._sums(x) / self.sizes[:, None]
        # An analysis of variance: how much images vary within a bag, against how much bags do.
        squares = x.square().sum() - self.sizes.float() @ means.square().sum(1)
        within = squares.clamp(min=1e-6) / max(len(x) - len(bags), 1)
        between = (means.square().sum(1) - within / self.sizes).mean()
        self.worth = float((within / between.clamp(min=1e-9)).clamp(1, _MOST_WORTH))
        # Fitted together with the classes, or a site's shift would pass for its commonest class.
        design = torch.cat([one_hot(sites).float(), self.truth], 1)
        shifts = (torch.linalg.pinv(design) @ means)[sites]
        shifts -= shifts.mean(0)
        self.x, self.means = x.sub_(shifts[self.bag]), means - shifts

    def validated(self, folds: Tensor) -> dict[_Story, Tensor]:
        """``[images, classes]`` for each story: the scores under a fit that has not met them."""
        commonest = self.truth.sum(0).argsort(descending=True, stable=True).tolist()
        stories = [_Story(commonest[0], attends=False)] + [
            _Story(background, True, from_unusual)
            for background in commonest[:_MOST_BACKGROUNDS]
            for from_unusual in (False, True)
        ]
        found = {story: torch.zeros(len(self.x), len(commonest)) for story in stories}
        for fold in folds.unique():
            noise, held = self.noise(folds != fold), (folds == fold)[self.bag]
            for story, scores in found.items():
                weight, bias, _ = self.discriminant(story, folds != fold, *noise)
                scores[held] = self.x[held] @ weight.T + bias
        return found

    def noise(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The covariance and precision of these bags' images, and each bag's most unusual one."""
        x = self.x[rows[self.bag]]
        covariance = x.T @ x / max(len(x), 1)
        ridged = covariance + _RIDGE * torch.eye(len(covariance))
        precision = blockwise(torch.linalg.inv, ridged, self.members)
        distances = (self.x @ precision * self.x).sum(1, keepdim=True)
        return covariance, precision, self._sums(self._softmax(distances)[0] * self.x)

    def discriminant(
        self, story: _Story, rows: Tensor, covariance: Tensor, precision: Tensor, unusual: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A weight and a bias for scores of unit spread, and each class's gap to the background.

        Each round refits to the images that the last attended to, as the EM algorithm does.
        """
        shares = self.truth * rows[:, None] / self.truth[rows].sum(0).clamp(min=1)
        is_sought = self.truth[rows].any(0) & (torch.arange(shares.shape[1]) != story.background)
        usual = shares[:, story.background] @ self.means
        centres = shares.T @ (unusual if story.from_unusual else self.means)
        apart = centres - centres[story.background]
        for left in reversed(range(1 + _ROUNDS * story.attends)):
            apart = apart * is_sought[:, None]
            weight = apart @ precision
            weight /= ((weight @ covariance * weight).sum(1, keepdim=True) + 1e-12).sqrt()
            if left:
                attention = self._softmax(_SHARPNESS * self._own(self.x @ weight.T))[0]
                apart = (attention * shares[self.bag]).T @ self.x - usual
        return weight, -weight @ usual, apart

    def ratios(self, story: _Story, scores: Tensor, worth: float) -> tuple[Tensor, Tensor, Tensor]:
        """The bags' log-likelihood ratios, and the slope and intercept that give the images'.

        A score is taken for N(0, 1) in the background, and N(gap, 1) where it shows its class.
        """
        is_usual = (self.labels == story.background)[self.bag]
        variance, mean = torch.var_mean(scores[is_usual], 0, correction=0)
        z = (scores - mean) / (spread := variance.sqrt().clamp(min=1e-3))
        shares, own = self.truth / self.truth.sum(0).clamp(min=1), self._own(z)
        gap = torch.full_like(mean, _SHARPNESS * story.attends)
        for _ in range(1 + 3 * _ROUNDS * story.attends):
            attention = self._softmax(gap[self.labels[self.bag], None] * own)[0]
            gap = (shares.T @ self._sums(attention * own))[:, 0].clamp(min=1e-3)
        level = gap.square() / 2
        if story.attends:  # A tail that is plainly heavier would make a large clear bag look ill.
            seen = (gap * z[is_usual]).logsumexp(0) - is_usual.sum().log()
            level = level.maximum(seen - _MARGIN)
        each, sizes = gap * z - level, self.sizes[:, None]
        if story.attends:
            found = self._softmax(each)[1] - sizes.log()
        else:
            found = self._sums(each) * (worth / (sizes + worth) if worth else 1 / sizes)
        return found, gap / spread, -gap * mean / spread - level

    def _own(self, scores: Tensor) -> Tensor:
        """``[images, 1]``: those for the label of each one's bag."""
        return scores.gather(1, self.labels[self.bag, None])

    def _sums(self, values: Tensor) -> Tensor:
        return torch.segment_reduce(values, "sum", lengths=self.sizes)

    def _softmax(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Within each bag, and the logarithm of what it divides by."""
        peak = torch.segment_reduce(scores, "max", lengths=self.sizes)
        log_total = peak + self._sums((scores - peak[self.bag]).exp()).log()
        return (scores - log_total[self.bag]).exp(), log_total


def _loss(logits: Tensor, truth: Tensor) -> Tensor:
    return cross_entropy(logits + (truth.sum(0) + 0.5).log(), truth, reduction="sum")


@torch.enable_grad()
def rescaled(logits: Tensor, truth: Tensor) -> tuple[float, Tensor, Tensor]:
    """The least loss, and the gain and offsets at which these logits are log-likelihoods.

    :param truth: ``[bags, classes]``, the probability of each label.
    """
    values = torch.zeros(1 + logits.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([values], line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        found = _loss(values[0].exp() * logits + values[1:], truth) + values.square().sum() / 8
        found.backward()
        return found.detach()

    optimizer.step(loss)
    return loss().item(), values[0].detach().exp(), values[1:].detach()
