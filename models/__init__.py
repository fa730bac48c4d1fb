"""Pyro models: Bayesian networks, their priors, and the objectives that train them."""

from .backbones.backbone import Backbone, SmallCNN
from .backbones.hub import load_backbone
from .bayesian import make_bayesian
from .classifier import Classifier
from .invariance import Pairs, bernoulli_invariance, categorical_invariance, gaussian_invariance
from .layers import activation_moments
from .likelihoods import Likelihood
from .objectives import VIL, Activations, Objective
from .priors import NormalPrior, ScaleMixture, ScaleMixturePrior
from .sites import SiteModel, SitePriors, Summary, site_model

__all__ = [
    "VIL",
    "Activations",
    "Backbone",
    "Classifier",
    "Likelihood",
    "NormalPrior",
    "Objective",
    "Pairs",
    "ScaleMixture",
    "ScaleMixturePrior",
    "SiteModel",
    "SitePriors",
    "SmallCNN",
    "Summary",
    "activation_moments",
    "bernoulli_invariance",
    "categorical_invariance",
    "gaussian_invariance",
    "load_backbone",
    "make_bayesian",
    "site_model",
]
