"""Which training examples make up a batch."""

import numpy as np


class Sampler:
    """Draws positions of examples, with replacement. All randomness comes from the ``rng`` given.

    Domains weigh alike. Within one, classes keep their frequencies unless ``balance_classes``.
    """

    def __init__(self, labels: np.ndarray, domains: np.ndarray, balance_classes: bool) -> None:
        self.labels = labels
        self.counts = np.zeros((domains.max() + 1, labels.max() + 1), dtype=np.int64)
        np.add.at(self.counts, (domains, labels), 1)
        self._order = np.lexsort((labels, domains))
        self._starts = (self.counts.cumsum() - self.counts.ravel()).reshape(self.counts.shape)
        weights = self.counts > 0 if balance_classes else self.counts
        self._class_prior = weights / weights.sum(1, keepdims=True)

    def chances(self, domains: np.ndarray) -> np.ndarray:
        """Of each example, given its domain, to be the one that a draw gives."""
        cells = domains, self.labels
        return self._class_prior[cells] / self.counts[cells] / len(self.counts)

    def by_domain(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """As many from each domain as from any other, give or take one."""
        domains = np.resize(rng.permutation(len(self.counts)), size)
        shares = np.bincount(domains, minlength=len(self.counts))
        return np.concatenate([self._from_domain(rng, *share) for share in enumerate(shares)])

    def all_pairs(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Sets of one class from every domain, so that each image has targets.

        Classes are drawn from their prior, which therefore stays as it is however many there are.
        A batch has few sets, so independent draws would swing its class mix and slow training.
        """
        count = len(self.counts)
        labels = _stratified(rng, self._class_prior.mean(0), -(-size // count))
        # A random order of the domains that have the class, repeated to fill its set.
        present = self.counts.T[labels] > 0
        order = np.argsort(rng.random(present.shape) - present, axis=1)
        domains = np.take_along_axis(order, np.arange(count) % present.sum(1, keepdims=True), 1)
        return self._from_cells(rng, domains.ravel(), labels.repeat(count))[:size]

    def episode(self, rng: np.random.Generator, size: int, sources: int) -> np.ndarray:
        """VIL App. B: ``sources`` images of one domain, then their classes from each other one."""
        source = int(rng.integers(len(self.counts)))
        labelled = self._from_domain(rng, source, sources)
        wanted = rng.permutation(np.unique(self.labels[labelled]))
        labels, domains = np.nonzero(self.counts.T[wanted])
        cells = np.flatnonzero(domains != source)
        if not len(cells):
            return labelled
        cells = np.resize(cells, size - sources)
        return np.concatenate(
            [labelled, self._from_cells(rng, domains[cells], wanted[labels[cells]])]
        )

    def _from_domain(self, rng: np.random.Generator, domain: int, size: int) -> np.ndarray:
        labels = rng.choice(self.counts.shape[1], size, p=self._class_prior[domain])
        return self._from_cells(rng, np.full(size, domain), labels)

    def _from_cells(
        self, rng: np.random.Generator, domains: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        return self._order[
            self._starts[domains, labels] + rng.integers(self.counts[domains, labels])
        ]


def _stratified(rng: np.random.Generator, prior: np.ndarray, size: int) -> np.ndarray:
    """Systematic sampling: each class comes ``size * prior`` times, rounded up or down."""
    classes = rng.permutation(np.flatnonzero(prior))  # so that any two can share a batch
    points = (rng.random() + rng.permutation(size)) / size
    return classes[np.searchsorted(prior[classes].cumsum()[:-1], points, side="right")]
