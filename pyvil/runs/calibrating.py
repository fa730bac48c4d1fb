"""Refitting a run's temperature, and giving it prediction sets and a referral threshold."""

import os
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from pyvil.analysis.calibration import conformal_threshold, referral_threshold
from pyvil.analysis.prediction import Prediction
from pyvil.data.audit import require_readable
from pyvil.data.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, unknown, warn
from pyvil.files import fingerprint
from pyvil.progress import say
from pyvil.runs import fitting
from pyvil.runs.partition import check_sources, repartition
from pyvil.runs.run import Run, warn_of_unknown_classes
from pyvil.runs.storage import as_run, folder_for, store

_SOURCES = {
    "validation": "source validation images",
    "domains": "images of source domains held out in turn",
    "site": "labelled images of the new site",
}


def calibrate(
    run: Run | str | Path,
    data: Any = None,
    *,
    on: str | None = None,
    domain: str | None = None,
    images: int | None = None,
    coverage: float = 0.9,
    max_error: float = 0.05,
    seed: int = 0,
    skip_unreadable: bool = False,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Run:
    """A run with the same weights, a refitted temperature, prediction sets and referrals.

    :param on: ``validation``, ``domains`` (source domains held out in turn) or ``site``. By
        default ``site`` if there is a new one, and otherwise what training used.
    :param data: labelled images. Its domains that the run has never met are the new site. A
        held-out domain counts only if ``domain`` names it or the data holds no source domain.
    :param images: use only this many of the site's, drawn by ``seed``. Those used, and the rest of
        their groups, are no longer scored by ``evaluate``.
    :param coverage: how often a prediction set should hold the true class.
    :param max_error: the error rate allowed among the images that are not referred.

    >>> run = pyvil.calibrate(pyvil.train(data, "erm", "d", steps=40), data, domain="d", images=40)
    >>> len(run.predictions["d"]), run.calibration.fitted_on
    (20, 'site')
    """
    run = as_run(run)
    folder = None if out is None else folder_for(out, overwrite, run)
    if on is not None and on not in _SOURCES:
        raise unknown("calibration source", on, _SOURCES)
    if data is None and domain is not None:
        data = run.provenance.reload()
    data = None if data is None else load_data(data)
    site = _find_site(run, data, domain)
    on = on or ("site" if site is not None else "domains" if run.record.left_out else "validation")
    if on == "site":
        run, evidence = _use_site(run, site, images, seed, skip_unreadable)
    elif domain is not None or images is not None:
        raise PyvilError(
            "domain and images choose a new site's images: pass its data, with on=site"
        )
    else:
        if on == "domains" and run.record.left_out is None:
            run = _retrain_without_each(run, data)
        elif data is not None and data.fingerprints() != run.provenance.fingerprints:
            warn("the data given is not used: source images come from the run's own predictions")
        evidence = fitting.source_evidence(run, on)

    say(f"Calibrating on {len(evidence):,} {_SOURCES[on]}")
    calibration = fitting.fitted_temperature(evidence, on)
    probs, labels = evidence.with_calibration(calibration)._exact[0], evidence.labels
    calibration = replace(
        calibration,
        coverage=coverage,
        set_threshold=conformal_threshold(probs, labels, coverage),
        max_error=max_error,
        referral_threshold=referral_threshold(probs, labels, max_error),
    )
    used = evidence.images[["digest", "label"]].to_numpy().tolist() if on == "site" else []
    facts = {"calibration": [on, coverage, max_error], "site": fingerprint(sorted(used))}
    record = replace(run.record, request=run.record.request.with_facts(**facts))
    return store(Run(replace(run.predictor, calibration=calibration), record), folder)


def _find_site(run: Run, data: Data | None, domain: str | None) -> Data | None:
    if data is None:
        return None
    if domain is not None:
        return data[domain]
    others = [name for name in data.domains if name not in run.sources]
    if others != data.domains:  # The training data, whose held-out domain must stay untouched.
        others = [name for name in others if name not in run.holdout]
    return data[others] if others else None


def _use_site(
    run: Run, site: Data | None, images: int | None, seed: int, skip: bool
) -> tuple[Run, Prediction]:
    """Predict the site's images, and strike them from what the run is judged on."""
    if site is None:
        raise PyvilError("there is no new site: pass its labelled images, or name it with domain")
    if (images is not None and images < 1) or not 0 <= seed < 2**32:
        raise PyvilError("images must be at least 1, and seed must not be negative")
    if sources := [name for name in site.domains if name in run.sources]:
        raise PyvilError(f"'{sources[0]}' is a source domain, not a new site. Use on=validation.")
    whole = require_readable(site, skip or run.predictor.settings.skip_unreadable)
    site = whole.sample(images, seed) if images else whole
    # Other images of the same patients would flatter the calibration, so they go too.
    related = whole.table["group"].isin(set(site.table["group"]) - {""})
    spent = whole.select(related | whole.table["path"].isin(site.table["path"]))
    warn_of_unknown_classes(site, run.classes)
    evidence = run.predictor.prediction(site, run.predictor.infer(site), run.sources)
    return without(run, spent), evidence


def without(run: Run, spent: Data) -> Run:
    """The run, never again scored on these images, wherever and under whatever name they lie."""
    digests, scored = {example.digest for example in spent.examples}, run.record.scored
    if scored is not None and "digest" in scored.images:
        scored = scored.select(~scored.images["digest"].isin(digests))
    elif scored is not None:  # Format 1 kept no digests, but an image's prediction gives it away.
        distance = torch.cdist(run.predictor.infer(spent).log_probs, scored.raw_log_probs).numpy()
        names = [
            np.array([PurePath(p).name for p in t["path"]]) for t in (spent.table, scored.images)
        ]
        # Other hardware rounds differently, so a namesake may be a little further off.
        excess = distance - np.where(np.equal.outer(*names), 0.02, 1e-4)
        scored = scored.select(~np.isin(range(len(scored)), excess.argmin(1)[excess.min(1) < 0]))
    provenance = replace(run.provenance, fitted=run.provenance.fitted | digests)
    return Run(run.predictor, replace(run.record, provenance=provenance, scored=scored))


def _retrain_without_each(run: Run, data: Data | None) -> Run:
    config = replace(
        run.record.request.config, runtime={"device": str(run.predictor.learner.device)}
    )
    fitting.require_untouched_backbone(run)
    check_sources(run.sources, config, leaving_one_out=True)
    partition = repartition(
        run, (run.provenance.reload() if data is None else data)[run.sources], config
    )
    left_out = fitting.predict_left_out(run, config, partition, run.classes, None)
    return Run(run.predictor, replace(run.record, left_out=left_out))
