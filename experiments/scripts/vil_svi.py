"""VIL with Pyro's stock SVI, on rotated digits. Pass --autonormal to use a stock guide too."""

import argparse

import numpy as np
import pyro
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam

from pyvil.data import rotated_digits
from pyvil.guides import AutoGuideAdapter, MeanFieldGuide
from pyvil.models import VIL, Classifier, SmallCNN


def tensors(data):
    images = torch.from_numpy(np.stack([example.content() for example in data.examples]))
    labels, domains = data.codes("label", data.classes), data.codes("domain", data.domains)
    return images.permute(0, 3, 1, 2) / 255, torch.tensor(labels), torch.tensor(domains)


def main(autonormal=False, steps=400):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    digits = rotated_digits()
    images, labels, domains = tensors(digits[["15", "30", "45", "60", "75"]])

    model = Classifier(SmallCNN(), in_features=128, num_classes=10, feature_dim=64)
    if autonormal:
        guide = AutoGuideAdapter(AutoNormal(model, init_scale=0.03), images[:1], labels[:1])
    else:
        guide = MeanFieldGuide.from_model(model, images[:1])
    vil = VIL(model, guide, kl_weight=0.1 / len(images), feature_draws=2, classifier_draws=2)
    svi = SVI(vil.model, vil.guide, Adam({"lr": 3e-3}), Trace_ELBO())
    for step in range(steps):
        batch = torch.randint(len(images), (100,))
        svi.step(images[batch], labels[batch], domains[batch], ramp=step / steps)

    images, labels, _ = tensors(digits[["0", "90"]])
    logits = Predictive(model, guide=guide, num_samples=8)(images)["logits"]
    return (logits.softmax(-1).mean(0).argmax(-1) == labels).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--autonormal", action="store_true")
    print(f"Accuracy at 0 and 90 degrees: {main(parser.parse_args().autonormal):.1%}")
