"""Refitting a run's temperature, and giving it prediction sets and a referral threshold."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pyvil.analysis.calibration import conformal_threshold, referral_threshold
from pyvil.analysis.prediction import Prediction
from pyvil.data.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, unknown, warn
from pyvil.progress import say
from pyvil.runs.fitting import (
    fitted_temperature,
    predict_left_out,
    source_evidence,
)
from pyvil.runs.provenance import example_keys, image_identity
from pyvil.runs.refining import repartition, require_untouched_backbone
from pyvil.runs.run import Run, warn_of_unknown_classes
from pyvil.runs.storage import as_run
from pyvil.training.chains import new_learner
from pyvil.training.config import Config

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
    """
    run = as_run(run)
    if on is not None and on not in _SOURCES:
        raise unknown("calibration source", on, _SOURCES)
    if data is None and domain is not None:
        data = run.provenance.reload()
    data = None if data is None else load_data(data)
    site = _find_site(run, data, domain)
    on = on or ("site" if site is not None else "domains" if run._left_out else "validation")
    result = replace(run, path=None)
    if on == "site":
        evidence = _use_site(result, site, images, seed, skip_unreadable)
    elif domain is not None or images is not None:
        raise PyvilError(
            "domain and images choose a new site's images: pass its data, with on=site"
        )
    else:
        if on == "domains" and run._left_out is None:
            result._left_out = _retrain_without_each(run, data)
        elif data is not None and data.fingerprints() != run.provenance.fingerprints:
            warn("the data given is not used: source images come from the run's own predictions")
        evidence = source_evidence(result, on)

    say(f"Calibrating on {len(evidence):,} {_SOURCES[on]}")
    calibration = fitted_temperature(evidence, on)
    probs, labels = evidence.with_calibration(calibration)._exact[0], evidence.labels
    result.calibration = replace(
        calibration,
        coverage=coverage,
        set_threshold=conformal_threshold(probs, labels, coverage),
        max_error=max_error,
        referral_threshold=referral_threshold(probs, labels, max_error),
    )
    result._request = run._request | {"calibration": asdict(result.calibration)}
    if out is not None:
        result.save(out, overwrite)
    return result


def _find_site(run: Run, data: Data | None, domain: str | None) -> Data | None:
    if data is None:
        return None
    if domain is not None:
        return data[domain]
    others = [name for name in data.domains if name not in run.sources]
    if others != data.domains:  # The training data, whose held-out domain must stay untouched.
        others = [name for name in others if name not in run.holdout]
    return data[others] if others else None


def _use_site(run: Run, site: Data | None, images: int | None, seed: int, skip: bool) -> Prediction:
    """Predict the site's images, and strike them from what the run is judged on."""
    if site is None:
        raise PyvilError("there is no new site: pass its labelled images, or name it with domain")
    if (images is not None and images < 1) or not 0 <= seed < 2**32:
        raise PyvilError("images must be at least 1, and seed must not be negative")
    if sources := [name for name in site.domains if name in run.sources]:
        raise PyvilError(f"'{sources[0]}' is a source domain, not a new site. Use on=validation.")
    whole = run._readable(site, skip)
    site = whole.sample(images, seed) if images else whole
    # Other images of the same patients would flatter the calibration, so they go too.
    related = whole.table["group"].isin(set(site.table["group"]) - {""})
    spent = whole.select(related | whole.table["path"].isin(site.table["path"]))
    warn_of_unknown_classes(site, run.classes)
    run.provenance = replace(
        run.provenance, fitted=run.provenance.fitted | set(example_keys(spent))
    )
    if run._scored is not None:
        used = set(map(image_identity, spent.table.itertuples()))
        scored = map(image_identity, run._scored.images.itertuples())
        run._scored = run._scored.select([identity not in used for identity in scored])
    return run._prediction(site, run._infer(site, cache=True))


def _retrain_without_each(run: Run, data: Data | None) -> Prediction:
    config = Config.resolve(run.config | {"temperature": "domains"})
    require_untouched_backbone(run)
    data = run.provenance.reload() if data is None else data
    partition = repartition(run, data[run.sources], config)
    untrained = new_learner(config.settings, run._learner.backbone, partition.train)
    return predict_left_out(untrained, config, partition, run.classes, None)
