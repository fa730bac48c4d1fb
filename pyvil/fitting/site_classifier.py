"""The model of sites as a scikit-learn estimator."""

import copy
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from pyvil.analysis.target import Target
from pyvil.fitting.source_findings import with_closed_form
from pyvil.methods.discriminant import fit_discriminant
from pyvil.models.sites import Summary
from pyvil.runs.predictor import Predictor
from pyvil.training.config import Config
from pyvil.training.inference import average_draws, count_draws, in_plate
from pyvil.training.isolation import isolated
from pyvil.training.networks import build_learner


class SiteClassifier(ClassifierMixin, BaseEstimator):
    """Classifies feature vectors of an unseen site, as the method ``discriminant`` does.

    >>> x, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2
    >>> model = pyvil.SiteClassifier().fit(x + 9 * y[:, None], y, domains=np.arange(40) // 20)
    >>> model.predict(x[:2])
    array([0, 0])

    :param site_priors: other values for :class:`pyvil.models.SitePriors`.
    :param draws: of the posterior, for each prediction; 0 uses its mean.
    """

    def __init__(self, site_priors: dict[str, float] | None = None, draws: int = 32) -> None:
        self.site_priors, self.draws = site_priors, draws

    def fit(self, X: Any, y: Any, domains: Any = None) -> Self:
        """:param domains: each row's site. Without them, all rows are of one."""
        X, y = validate_data(self, X, y, dtype=np.float32)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) < 2:
            raise ValueError("y has only one class, and there must be two or more")
        sites = np.asarray([""] * len(y) if domains is None else domains, dtype=str).ravel()
        check_consistent_length(X, sites)
        summary = Summary.total(
            Summary.of(name, torch.tensor(X[rows]), torch.tensor(codes[rows]), count)
            for name in np.unique(sites).tolist()
            for rows in [sites == name]
        )
        options = {"method": "discriminant", "backbone": None, "device": "cpu"}
        config = Config.resolve(options | {"site_priors": self.site_priors}, X.shape[1], count)
        target = Target([str(code) for code in range(count)])
        with isolated(), torch.no_grad():
            learner = build_learner(config, None, target, X.shape[1])
            fit_discriminant(learner, summary, config.settings)
            learner = with_closed_form(Predictor(learner, target, config.settings)).learner
            stacked = in_plate(list(learner.draws(count_draws(learner, self.draws))))
            # In double precision, so that a row's answer does not depend on the rows beside it.
            network = learner.model.at({name: each.double() for name, each in stacked.items()})
            self.network_ = copy.deepcopy(network).double().eval()
        return self

    @torch.no_grad()
    def predict_proba(self, X: Any) -> np.ndarray:
        """``[rows, classes]``, in the order of ``classes_``."""
        check_is_fitted(self)
        x = torch.tensor(validate_data(self, X, reset=False, dtype=np.float64, order="C"))
        parts = (self.network_.read_out(self.network_.standardize(p))[0] for p in x.split(4096))
        return torch.cat([average_draws([p.log_softmax(-1)])[0] for p in parts]).exp().numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]
