"""scikit-learn and skada on the default backbone's features."""

import functools

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from sklearn.preprocessing import StandardScaler

import pyvil
from pyvil.analysis import classification_metrics


@functools.cache
def features(data):
    """Any run over the frozen backbone gives them."""
    run = pyvil.train(data, "erm", steps=1, standardize=False, temperature="none")
    return run.infer(data).embedding.double().numpy()


def baselines(data, site, seed):
    """They use every source image and draw nothing at random, so one seed serves."""
    from skada import CORALAdapter

    if seed:
        return
    is_new = (data.table["domain"] == site).to_numpy()
    x = StandardScaler().fit(features(data)[~is_new]).transform(features(data))
    y, domains = data.codes("label", data.classes), data.codes("domain", data.domains)

    def scored(name, x):
        search = GridSearchCV(
            LogisticRegression(class_weight="balanced", tol=1e-3, max_iter=300),
            {"C": np.logspace(-4, 0, 5)},
            scoring="balanced_accuracy",
            cv=LeaveOneGroupOut(),
        ).fit(x[~is_new], y[~is_new], groups=domains[~is_new])
        metrics = classification_metrics(search.predict_proba(x[is_new]), y[is_new])
        return {"variant": name} | {key: metrics[key] for key in ("n", "accuracy", "nll", "ece")}

    yield scored("logistic regression", x)
    centres = pd.DataFrame(x).groupby(domains).transform("mean").to_numpy()
    yield scored("logistic regression, each site centred", x - centres)
    yield scored("skada's CORAL", CORALAdapter().fit_transform(x, sample_domain=1 - 2 * is_new))
