"""Grades, findings and bags beside a logistic regression on the same features.

    python experiments/results/targets.py FOLDER [SET ...]

FOLDER holds retinopathy, land_cover and glioma, each as data.csv with its images. Each site is held
out in turn, and its row goes to targets.csv beside this file.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyvil
from pyvil.data.loading import load_inputs
from pyvil.training.feed import image_features

GRADES = ["none", "mild", "moderate", "severe", "proliferative"]
FINDINGS = ["buildings", "road", "water", "farmland"]
ASKED = {
    "retinopathy": {"grades": GRADES},
    "land_cover": {"findings": FINDINGS},
    "glioma": {"bags": "bag"},
}
#: So that adapting reads the features that training cached.
SETTINGS = {"precision": "bf16"}
RESULTS = Path(__file__).with_suffix(".csv")


def baseline(name, table, x, is_new):
    def fitted(labels):
        rows = ~is_new & labels.notna()
        model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=500))
        return model.fit(x[rows], labels[rows])

    new = table[is_new]
    if name == "retinopathy":
        grades = table["label"].map(GRADES.index)
        said = fitted(grades).predict(x[is_new])
        return cohen_kappa_score(grades[is_new], said, weights="quadratic")
    if name == "glioma":  # Each slice inherits its bag's label, and a bag has their mean logit.
        logits = fitted(table["label"]).decision_function(x[is_new])
        bags = new.assign(logit=logits).groupby("bag").agg({"logit": "mean", "label": "first"})
        return roc_auc_score(bags["label"] == "tumour", bags["logit"])
    known = {each: is_new & table[each].notna() for each in FINDINGS}
    areas = [
        roc_auc_score(table[each][rows], fitted(table[each]).decision_function(x[rows]))
        for each, rows in known.items()
        if table[each][rows].nunique() == 2
    ]
    return np.mean(areas)


def score(prediction):
    found = prediction.metrics()
    return found.get("kappa", found["auroc"])


def same_images(whole, part):
    """For each question, the predictions of ``whole`` on the images that ``part`` has."""
    wholes, parts = (getattr(each, "each", {"": each}) for each in (whole, part))
    for name, own in parts.items():
        rest = wholes[name].select(wholes[name].images["digest"].isin(own.images["digest"]))
        if rest.images["label"].nunique() > 1:
            yield rest


def measure(name, path):
    table = pd.read_csv(path)
    for site in sorted(set(table["domain"])):
        run = pyvil.train(path, holdout=site, **ASKED[name], **SETTINGS)
        reader = next(iter(run.questions.values())).predictor
        x = image_features(reader.learner, load_inputs(path).examples, reader.settings).numpy()
        row = {"set": name, "site": site}
        row["baseline"] = baseline(name, table, x, table["domain"] == site)
        adapted = {f"{n} labels": pyvil.adapt(run, domain=site, labels=n) for n in (0, 30)}
        for step, each in ({"default": run} | adapted).items():
            found = each.predictions[site]
            row |= {step: score(found), f"{step} nll": found.metrics()["nll"]}
        rest, unadapted = adapted["30 labels"].predictions[site], run.predictions[site]
        row["default, same images"] = np.mean(list(map(score, same_images(unadapted, rest))))
        losses = [each.metrics()["nll"] for each in same_images(unadapted, rest)]
        row["default nll, same images"] = np.mean(losses)
        for finding, own in unadapted.metrics().get("findings", {}).items():
            row[finding] = own["auroc"]
        if "shows" in table:
            bags = run.predictions[site].to_frame().query("label == 'tumour'")
            shows = dict(zip(table["path"].map(lambda each: Path(each).name), table["shows"]))
            row["evidence"] = np.mean([shows[Path(each).name] for each in bags["evidence"]])
        print(row, flush=True)
        yield row


if __name__ == "__main__":
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    for name in sys.argv[2:] or ASKED:
        with pyvil.quiet():
            rows = pd.DataFrame(measure(name, Path(sys.argv[1], name, "data.csv")))
        earlier = pd.read_csv(RESULTS).query("set != @name") if RESULTS.exists() else None
        pd.concat([earlier, rows]).round(3).to_csv(RESULTS, index=False)
    print(pd.read_csv(RESULTS).groupby("set").mean(numeric_only=True).round(3).to_string())
