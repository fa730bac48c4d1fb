"""One table of all the methods, as heads over the frozen features of DINOv2.

python experiments/results/methods.py DATA SWEEP [--budget cpu] [--methods A,B] [--trials N]

DATA is a folder or manifest of images, or `spurious` for the spurious-feature task, rotated. The
features are taken once, so that no run holds a backbone. Each run's figures go to SWEEP.csv.
"""

import argparse
from pathlib import Path

import torch

import pyvil
from pyvil.data.spurious import spurious_features
from pyvil.training.config import Config
from pyvil.training.feed import Feed
from pyvil.training.networks import new_learner, set_precision


def features(data):
    config = Config.resolve({"backbone": "facebook/dinov2-small"})
    set_precision(learner := new_learner(config, None, data), "auto", "extract")
    feed = Feed(learner, data, config.settings, "features")
    labels, domains, groups = (list(data.table[name]) for name in ("label", "domain", "group"))
    vectors = torch.cat(list(feed.batches())).cpu().numpy()
    return pyvil.load_data(vectors, labels=labels, domains=domains, groups=groups)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "sweep", "--budget", "--methods"):
        parser.add_argument(name)
    for name in ("--seeds", "--trials", "--workers"):
        parser.add_argument(name, type=int)
    options = {name: value for name, value in vars(parser.parse_args()).items() if value}
    source, out = options.pop("data"), options.pop("sweep")
    if source == "spurious":
        data, options["holdouts"] = spurious_features(rotated=True, seed=0), ["test"]
    else:
        data = features(pyvil.load_data(source))
    sweep = pyvil.sweep(data, out, config=Path(__file__).with_suffix(".toml"), **options)
    sweep.scores().drop(columns="run").to_csv(f"{out}.csv", index=False, float_format="%.4g")
    print(sweep.table())
