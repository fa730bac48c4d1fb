"""Adapting a sweep's VIL runs to their held-out domains, beside scikit-learn and skada.

python experiments/results/new_site.py measure SWEEP PART... > new-site.csv
python experiments/results/new_site.py tables new-site.csv [--plot new-site.png]

The parts are unlabelled, labels, baselines (which needs skada), skewed and guarantees.
"""

import argparse
import sys
import time
import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import pyvil
from pyvil.analysis import Calibration, classification_metrics, fit_temperature
from pyvil.analysis.safeguards import Promises
from pyvil.plots.adaptation import label_curve

COUNTS, DRAWS, SAMPLE = (10, 30, 60), 200, 100


def row(variant, metrics, labels=0):
    scores = {name: metrics[name] for name in ("accuracy", "nll", "ece")}
    return {"variant": variant, "labels": labels} | scores


def hidden(site):
    return pyvil.Data(site.table.assign(label=""))


def picks(run, site, count):
    return site.table["path"].isin(pyvil.suggest(run, hidden(site), images=count)["path"])


def unlabelled(run, site, data, rng):
    yield row("unadapted", run.score(site).metrics())
    yield row("unlabelled images", pyvil.adapt(run, hidden(site)).score(site).metrics())


def labels(run, site, data, rng):
    images, mix = hidden(site), site.table["label"].value_counts().to_dict()
    yield row("and the class mix", pyvil.adapt(run, images, class_mix=mix).score(site).metrics())
    given = [("suggested labels", n, site.select(picks(run, site, n))) for n in COUNTS]
    given.append(("random labels", 30, site.select(rng.choice(len(site), 30, replace=False))))
    for variant, count, labelled in given:
        start = time.process_time()
        adapted = pyvil.adapt(run, images, labelled)
        seconds = time.process_time() - start
        yield row(variant, adapted.score(site).metrics(), count) | {"seconds": seconds}


def baselines(run, site, data, rng):
    """Logistic regression on the run's standardised features, and on the same suggested labels."""
    from skada import CORALAdapter

    sources = data[run.sources]
    x, new = (run.predictor.infer(d, draws=0).embedding.numpy() for d in (sources, site))
    y, truth = (d.codes("label", run.classes) for d in (sources, site))

    def scored(x, y, new, truth, weights=None):
        balance = "balanced" if weights is None else None
        model = LogisticRegression(C=0.01, class_weight=balance, tol=1e-3).fit(x, y, weights)
        return classification_metrics(model.predict_proba(new), truth)

    yield row("scikit-learn", scored(x, y, new, truth))
    # Each source loses its class-balanced mean, and the site its plain mean.
    domains = sources.codes("domain", sources.domains)
    means = pd.DataFrame(x).groupby([domains, y]).mean().groupby(level=0).mean().to_numpy()
    aligned, centred = x - means[domains], new - new.mean(0)
    yield row("scikit-learn, site centred", scored(aligned, y, centred, truth))
    sides = np.r_[np.ones(len(x), int), -np.ones(len(new), int)]
    mapped = CORALAdapter().fit_transform(np.r_[x, new], sample_domain=sides)
    yield row("skada's CORAL", scored(mapped[: len(x)], y, mapped[len(x) :], truth))
    for count in COUNTS:
        known = picks(run, site, count).to_numpy()
        # The site's labels together weigh as much as the sources'.
        weights = np.r_[np.ones(len(x)), np.full(count, len(x) / count)]
        pooled = (
            np.r_[aligned, centred[known]],
            np.r_[y, truth[known]],
            centred[~known],
            truth[~known],
        )
        yield row("scikit-learn, sources and site", scored(*pooled, weights), count)


def skewed(run, site, data, rng):
    """For each class, a site of up to 300 images of which 85% are that class."""
    for name in site.classes:
        is_major = (site.table["label"] == name).to_numpy()
        major = rng.permutation(np.flatnonzero(is_major))[:255]
        minor = rng.permutation(np.flatnonzero(~is_major))[: round(len(major) * 15 / 85)]
        part = site.select(np.r_[major, minor])
        yield row("85% one class, unadapted", run.score(part).metrics())
        yield row("85% one class, adapted", pyvil.adapt(run, hidden(part)).score(part).metrics())


def guarantees(run, site, data, rng):
    """The site is the population, and each sample is drawn from it with replacement."""
    is_ready = pyvil.check(run, hidden(site)).verdict == "ready"
    adapted = pyvil.adapt(run, hidden(site))
    whole, shipped = adapted.score(site), run.score(site)
    accuracy, positive = shipped.metrics()["accuracy"], site.table["label"].mode()[0]
    wrong, is_positive = ~whole.correct.numpy(), (whole.images["label"] == positive).to_numpy()
    results = []
    for _ in range(DRAWS):
        rows = rng.integers(len(whole), size=SAMPLE)
        interval = shipped.select(rows).accuracy_interval()
        result = {"interval missed": not interval[0] <= accuracy <= interval[1]}
        sample = whole.select(rows)
        tempered = Calibration(fit_temperature(sample.raw_log_probs, sample.labels))
        for limit in (0.05, 0.2):
            promises = Promises(max_error=limit, positive=positive, sensitivity=0.9)
            judged = whole.with_calibration(promises.fit(sample, tempered, "sample"))
            kept = ~judged.referred.numpy()
            result[f"{limit:.0%} limit broken"] = (wrong & kept).sum() > limit * kept.sum()
            result[f"{limit:.0%} limit: referred"] = 1 - kept.mean()
        flagged = judged.flagged.numpy()
        result["90% sensitivity broken"] = flagged[is_positive].mean() < 0.9
        results.append(result | {"its specificity": 1 - flagged[~is_positive].mean()})
    yield {
        "variant": "guarantees",
        "ready without labels": float(is_ready),
        **pd.DataFrame(results).mean(),
    }


PARTS = {part.__name__: part for part in (unlabelled, labels, baselines, skewed, guarantees)}


def strangeness(run, site, strangers):
    """Novelty alone, which refers an image whatever the confidence threshold is."""
    calibrated = pyvil.calibrate(run, site, images=SAMPLE // 2)
    sets = {"strangers": calibrated.predict(strangers), "the site": calibrated.score(site)}
    limit = calibrated.calibration.novelty_threshold
    shares = {name: (p.novelty > limit).double().mean().item() for name, p in sets.items()}
    return {"variant": "guarantees"} | {f"novel: {name}": x for name, x in shares.items()}


def measure(sweep, parts, strangers):
    sweep, data = pyvil.load_sweep(sweep), None
    for job in [job for job in sweep.jobs if job.variant == "vil"]:
        run, (domain,) = pyvil.load(sweep.runs[job.run]), job.holdout
        data = data or run.provenance.reload()
        site = data[domain]
        site = site.select(~pd.Series([example.digest for example in site.examples]).duplicated())
        if strangers:
            yield {"seed": job.seed, "domain": domain} | strangeness(run, site, strangers)
        for part in parts:
            start = time.process_time()
            for each in PARTS[part](run, site, data, np.random.default_rng(job.seed)):
                yield {"seed": job.seed, "domain": domain} | each
            seconds = time.process_time() - start
            print(f"{domain}, seed {job.seed}, {part}: {seconds:.0f} s", file=sys.stderr)


def tables(results, plot):
    is_score = results["variant"] != "guarantees"
    scores = results[is_score].groupby(["variant", "labels", "seed", "domain"], sort=False)
    scores = scores[["accuracy", "nll", "ece"]].mean().reset_index()
    domains = sorted(set(scores["domain"]))
    print("| | Labels |", *(f"{name} |" for name in domains), "Mean | NLL | ECE |")
    print("|---|" + "--:|" * (len(domains) + 4))
    for (variant, count), rows in scores.groupby(["variant", "labels"], sort=False):
        cells = [f"{share:.1f}" for share in 100 * rows.groupby("domain")["accuracy"].mean()]
        seeds = 100 * rows.groupby("seed")["accuracy"].mean()
        cells.append(f"{seeds.mean():.1f}" + f" ± {seeds.sem():.1f}" * (len(seeds) > 1))
        cells += [f"{rows['nll'].mean():.2f}", f"{100 * rows['ece'].mean():.1f}"]
        print(f"| {variant} | {count:.0f} |", *(f"{cell} |" for cell in cells))
    if not is_score.all():
        shares = results[~is_score].dropna(axis=1, how="all").drop(columns=["variant", "seed"])
        print("\n| |", *(f"{name} |" for name in domains), "\n|---|" + "--:|" * len(domains))
        for name, values in (100 * shares.groupby("domain").mean().astype(float)).items():
            print(f"| {name} |", *(f"{value:.1f} |" for value in values))
    if "seconds" in results:
        print(f"\nAdapting with labels took at most {results['seconds'].max():.1f} s of CPU.")
    if plot:
        lines = dict.fromkeys(["unlabelled images", "suggested labels"], "pyvil adapt")
        lines |= {
            f"scikit-learn, {n}": "scikit-learn" for n in ("site centred", "sources and site")
        }
        curves = scores.assign(variant=scores["variant"].map(lines)).dropna()
        unadapted = scores.loc[scores["variant"] == "unadapted", "accuracy"].mean()
        label_curve(curves, unadapted).figure.savefig(plot, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["measure", "tables"])
    parser.add_argument("source")
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--strangers", help="a folder of images from another world")
    parser.add_argument("--plot")
    arguments = parser.parse_args()
    if arguments.command == "tables":
        tables(pd.read_csv(arguments.source), arguments.plot)
    else:
        warnings.simplefilter("ignore", pyvil.PyvilWarning)
        strangers = arguments.strangers and pyvil.load_site(arguments.strangers).sample(300)
        with pyvil.quiet():
            results = pd.DataFrame(measure(arguments.source, arguments.parts or PARTS, strangers))
        results.to_csv(sys.stdout, index=False, float_format="%.5g")
