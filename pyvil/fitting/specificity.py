"""Which input features the domains' posteriors disagree on by more than chance."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyvil.analysis.posterior import Posterior
from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError
from pyvil.fitting.partition import repartition
from pyvil.progress import progress, quiet
from pyvil.runs.run import Run
from pyvil.runs.storage import as_run
from pyvil.training.chains import run_chain


def domain_specificity(
    run: Run | str | Path,
    data: Any = None,
    *,
    permutations: int = 19,
    steps: int = 20,
    seed: int = 0,
    device: str = "auto",
) -> pd.DataFrame:
    """A row for each feature that the backbone gives, or that the data holds.

    PTG refines the run's feature layer once with the true domains, and once for each shuffle of
    the domains within classes. ``specificity`` is the share of variance between domains, averaged
    over the feature's weights, and ``chance`` its mean over the shuffles. ``p_value`` compares
    their ratio with each shuffle's largest, so it allows for there being many features.

    :param permutations: 19 is the least that can give a p-value of 0.05.
    """
    run = as_run(run, device)
    if permutations < 2:
        raise PyvilError(f"permutations is {permutations}, and must be at least 2")
    options = {"refine_steps": steps, "refine_scope": "none", "bayesian_steps": 0, "views": 0}
    config = run.record.config.then("ptg", options)
    parts = repartition(run, data, config)
    table, rng, shares = parts.train.table, np.random.default_rng(seed), []
    with progress("Shuffling domains", permutations + 1) as advance:
        for _ in range(permutations + 1):
            learner = copy.deepcopy(run.predictor.learner.at_site(None))
            with quiet():
                run_chain(learner, config, (Data(table), parts.split[1]), run.target, None)
            posterior = Posterior(learner.model, learner.guide, learner.domain_guides)
            first = "features" if learner.model.extra is None else "extra"
            shares.append(posterior.domain_specificity(f"{first}.weight", by="input").numpy())
            table = table.assign(domain=table.groupby("label")["domain"].transform(rng.permutation))
            advance(1)
    ratios = shares / np.mean(shares, axis=0).clip(min=1e-30)
    exceeded = (ratios[1:].max(1, keepdims=True) >= ratios[0]).sum(0)
    columns = {"specificity": shares[0], "chance": np.mean(shares[1:], axis=0)}
    return pd.DataFrame(columns | {"p_value": (1 + exceeded) / len(shares)}).rename_axis("feature")
