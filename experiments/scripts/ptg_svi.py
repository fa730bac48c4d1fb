"""The heart of PTG with stock SVI: one posterior per domain, then their aggregate."""

import pyro
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.optim import Adam
from vil_svi import tensors

from pyvil.data import rotated_digits
from pyvil.guides import MeanFieldGuide, aggregate
from pyvil.models import Classifier, Objective, SmallCNN, make_bayesian


def fit(model, guide, data, steps, lr, hide_types=()):
    images, labels, domains = tensors(data)
    objective = Objective(model, guide, kl_weight=0.01 / len(images))
    shared = poutine.block(objective.model, lambda site: site["type"] in hide_types)
    svi = SVI(shared, objective.guide, Adam({"lr": lr}), Trace_ELBO())
    for _ in range(steps):
        batch = torch.randint(len(images), (64,))
        svi.step(images[batch], labels[batch], domains[batch])
    model.zero_grad()  # Hidden parameters still collect gradients.


def main(steps=300):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    digits, sources = rotated_digits(), ["15", "30", "45", "60", "75"]

    # ERM, then MOPED on everything before the classifier.
    model = Classifier(SmallCNN(), in_features=128, num_classes=10, feature_dim=0, bayesian=())
    fit(model, None, digits[sources], steps, lr=3e-3)
    featurizer = [f"backbone.{layer}.weight" for layer in ("0.0", "1.0", "2.0", "3.2")]
    start = MeanFieldGuide.from_weights(make_bayesian(model, names=featurizer))

    # Each guide needs a name of its own in the param store. The model's parameters stay put.
    guides = {domain: MeanFieldGuide(start.moments(), name=domain) for domain in sources}
    for domain, guide in guides.items():
        fit(model, guide, digits[domain], steps // 10, 3e-4, hide_types=["param"])
    invariant = aggregate(guides)

    images, labels, _ = tensors(digits[["0", "90"]])
    logits = Predictive(model, guide=invariant, num_samples=8)(images)["logits"]
    return (logits.softmax(-1).mean(0).argmax(-1) == labels).float().mean().item()


if __name__ == "__main__":
    print(f"Accuracy at 0 and 90 degrees: {main():.1%}")
