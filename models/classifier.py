"""The network that every method trains."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from .bag_pooling import BagPooling
from .bayesian import make_bayesian, with_weights
from .layers import Dense, SiteEffect, Standardize, Whiten
from .likelihoods import Likelihood, Softmax
from .priors import Prior, ScaleMixturePrior
from .sharing import twin


class Classifier(PyroModule):
    """``backbone → [extra φ' → ReLU] → features φ → ReLU → classifier ψ``, as a Pyro model.

    Calling it draws the Bayesian weights, observes or samples the site ``label``, and returns
    the logits, which are also recorded at the site ``logits``.

    >>> model = Classifier(None, in_features=5, num_classes=3, feature_dim=8)
    >>> model(torch.randn(4, 5)).shape
    torch.Size([4, 3])

    :param backbone: maps a batch to ``[images, in_features]``; ``None`` for feature vectors.
    :param likelihood: how the label follows from ψ's outputs; by default, through a softmax.
    :param feature_dim: units of φ; 0 leaves the layer out.
    :param extra_layer: add φ' (VIL Table 2).
    :param linear: leave out the ReLU, give φ a unit per class, and start ψ at the identity.
    :param whiten: put a fixed linear map before the head, for training to set.
    :param classifier_hidden: hidden units of ψ, as in the PTG paper; 0 makes it linear.
    :param bayesian: the layers that get ``prior``, of ``extra``, ``features`` and ``classifier``.
    :param dataset_size: the number of training images, if ``SVI`` gets minibatches of them. The
        likelihood is then scaled up to that many.
    """

    def __init__(
        self,
        backbone: nn.Module | None,
        in_features: int,
        num_classes: int,
        *,
        likelihood: Likelihood | None = None,
        feature_dim: int = 512,
        extra_layer: bool = False,
        linear: bool = False,
        whiten: bool = False,
        classifier_hidden: int = 0,
        dropout: float = 0.0,
        bayesian: Sequence[str] = ("extra", "features", "classifier"),
        prior: Prior | None = None,
        dataset_size: int | None = None,
    ) -> None:
        super().__init__()
        if extra_layer and not feature_dim:
            raise ValueError("extra_layer needs a feature layer: set feature_dim above 0")
        if linear and (extra_layer or classifier_hidden or not feature_dim):
            raise ValueError("a linear head has a feature layer, and no other hidden layer")
        width = num_classes if linear else feature_dim or in_features
        self.dataset_size, self.linear, self.num_classes = dataset_size, linear, num_classes
        self.backbone = nn.Identity() if backbone is None else backbone
        self.standardize = Standardize(in_features)
        self.whiten = Whiten(in_features) if whiten else None
        self.extra = Dense(in_features, width) if extra_layer else None
        self.features = Dense(width if extra_layer else in_features, width) if feature_dim else None
        self.dropout = nn.Dropout(dropout)
        self.classifier: nn.Module = Dense(width, num_classes)
        self.likelihood = likelihood or Softmax()
        self.site_effect: SiteEffect | None = None
        #: For a run on bags: what makes one input of the features of a bag's images.
        self.pooling: BagPooling | None = None
        if classifier_hidden:
            self.classifier = nn.Sequential(
                Dense(width, classifier_hidden),
                nn.ReLU(),
                nn.Dropout(dropout),
                Dense(classifier_hidden, num_classes),
            )
        if linear:
            identity = {"weight": torch.eye(width), "bias": torch.zeros(width)}
            self.classifier.load_state_dict(identity)
            nn.init.zeros_(self.get_parameter("features.weight"))
        make_bayesian(self, prior or ScaleMixturePrior(), self.layer_weights(*bayesian))

    def layer_weights(self, *layers: str) -> list[str]:
        """The names of the point weights in these layers."""
        if unknown := set(layers) - {"extra", "features", "classifier"}:
            raise ValueError(f"no layer {unknown}: choose from extra, features and classifier")
        return [name for name, _ in self.named_parameters() if name.split(".")[0] in layers]

    @pyro.nn.pyro_method
    def embed(self, inputs: Tensor) -> Tensor:
        """The standardised output of the backbone."""
        return self.standardize(self.backbone(inputs))

    @pyro.nn.pyro_method
    def represent(self, embedding: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The classifier's input z, and what went into each feature layer."""
        z = embedding if self.site_effect is None else embedding - self.site_effect.shift
        z, layer_inputs = z if self.whiten is None else self.whiten(z), {}
        for name, layer in [("extra", self.extra), ("features", self.features)]:
            if layer is not None:
                layer_inputs[name] = z
                z = layer(z) if self.linear else layer(z).relu()
        return z, layer_inputs

    @pyro.nn.pyro_method
    def classify(self, z: Tensor, embedding: Tensor | None = None) -> Tensor:
        """The logits. Those of a model with a site's effect also depend on the ``embedding``."""
        logits = self.likelihood(self.classifier(self.dropout(z)))
        if self.site_effect is None or embedding is None:
            return logits
        return self.site_effect(logits, embedding)

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Tensor:
        """The logits, under one draw of the weights."""
        embedding = self.embed(inputs)
        logits = self.classify(self.represent(embedding)[0], embedding)
        scale = (self.dataset_size or len(inputs)) / len(inputs)
        with pyro.plate("images", len(inputs), dim=-1), pyro.poutine.scale(scale=scale):
            pyro.deterministic("logits", logits, event_dim=1)
            pyro.sample("label", dist.Categorical(logits=logits), obs=labels)
        return logits

    def at(self, weights: Mapping[str, Tensor]) -> "Network":
        """The network at one draw, as an ``nn.Sequential`` that is free of Pyro.

        Its parts are ``backbone``, ``standardize``, ``represent``, ``classify``, ``likelihood``
        and any ``site_effect``.
        """
        parts = {
            n: with_weights(part, weights, f"{n}.")
            for n, part in self._modules.items()
            if part is not None
        }
        hidden = [parts["whiten"]] if "whiten" in parts else []
        for name in (name for name in ("extra", "features") if name in parts):
            hidden += [parts[name]] if self.linear else [parts[name], nn.ReLU()]
        layers = OrderedDict(
            backbone=parts["backbone"],
            standardize=parts["standardize"],
            represent=nn.Sequential(*hidden),
            classify=parts["classifier"],
            likelihood=parts["likelihood"],
        )
        return Network(layers | {n: parts[n] for n in ["site_effect"] if n in parts})


class Network(nn.Sequential):
    """A :class:`Classifier` at fixed weights. Predicting, exporting and adapting all call it."""

    backbone: Any
    standardize: nn.Module
    represent: nn.Module
    classify: nn.Module
    likelihood: nn.Module

    def forward(self, input: Tensor) -> Tensor:
        """The logits."""
        return self.read_out(self.standardize(self.backbone(input)))[0]

    def folded(self) -> "Network":
        """The same function at one draw, with its whitening folded into the next layer."""
        whiten, layer, *rest = [*self.represent.children(), None, None]
        if not (isinstance(whiten, Whiten) and isinstance(layer, Dense)):
            return self
        other, layer = twin(self), twin(layer)
        layer.weight = nn.Parameter(layer.weight @ whiten.matrix.T, requires_grad=False)
        other.represent = nn.Sequential(layer, *rest[:-2])
        return other

    def read_out(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and z, from the standardised output of the backbone."""
        site: Any = self._modules.get("site_effect")
        z = self.represent(embedding if site is None else embedding - site.shift)
        logits = self.likelihood(self.classify(z))
        return logits if site is None else site(logits, embedding), z
