"""scikit-learn and skada on the default backbone's features, and sites that pool nothing."""

import functools

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from sklearn.preprocessing import StandardScaler

import pyvil
from pyvil.analysis import classification_metrics


@functools.cache
def features(data, **options):
    """Any run over the frozen backbone gives them."""
    run = pyvil.train(data, "erm", steps=1, standardize=False, temperature="none", **options)
    return run.infer(data).embedding.double().numpy()


def baselines(data, site, seed, **options):
    """They use every source image and draw nothing at random, so one seed serves."""
    from skada import CORALAdapter

    if seed:
        return
    is_new = (data.table["domain"] == site).to_numpy()
    raw = features(data, **options)
    x = StandardScaler().fit(raw[~is_new]).transform(raw)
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


def without_pooling(data, site, seed, **options):
    """`combine`, one summary at a time, beside what sites could do without it."""
    if seed:
        return
    is_new, sources = (data.table["domain"] == site).to_numpy(), set(data.domains) - {site}
    summaries = [pyvil.summarize(data[name], **options) for name in sorted(sources, reverse=True)]
    y = data.codes("label", data.classes)

    def scored(name, probs, classes, **more):
        whole = pd.DataFrame(np.asarray(probs), columns=classes).reindex(columns=data.classes)
        metrics = classification_metrics(whole.fillna(1e-6).to_numpy(), y[is_new])
        scores = {key: metrics[key] for key in ("n", "accuracy", "nll", "ece")}
        return {"variant": name} | scores | more

    run = functools.reduce(pyvil.combine, summaries)
    probs = run.predict(data[site]).probs
    pooled = pyvil.train(data, "discriminant", site, **options).predict(data[site]).probs
    gap = (probs - pooled).abs().max().item()
    yield scored("combined", probs, run.classes, gap=gap, **run.forecast.range)
    for alone in map(pyvil.combine, summaries):
        yield scored("each site alone", alone.predict(data[site]).probs, alone.classes)

    raw = features(data, **options)
    x, weights = StandardScaler().fit(raw[~is_new]).transform(raw), []
    for name in sorted(sources):
        rows = (data.table["domain"] == name).to_numpy()
        fit = LogisticRegression(C=0.01, class_weight="balanced", max_iter=300).fit(
            x[rows], y[rows]
        )
        own = np.column_stack([fit.coef_, fit.intercept_])
        weights.append(
            pd.DataFrame(np.vstack([-own, own]) / 2 if len(own) == 1 else own, fit.classes_)
        )
    mean = pd.concat(weights).groupby(level=0).mean()
    logits = x[is_new] @ mean.to_numpy()[:, :-1].T + mean.to_numpy()[:, -1]
    yield scored("averaged weights", softmax(logits, 1), [data.classes[i] for i in mean.index])
