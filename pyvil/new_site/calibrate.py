"""Refitting a run's temperature, and giving it prediction sets and a referral threshold."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from pyvil.analysis.prediction import Prediction
from pyvil.analysis.safeguards import Promises, majority_baseline
from pyvil.data.audit import require_readable
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data, load_site
from pyvil.errors import PyvilError, unknown, warn
from pyvil.files import fingerprint
from pyvil.fitting import produce as fitting
from pyvil.fitting.partition import check_sources, repartition
from pyvil.new_site.picks import find_picks
from pyvil.new_site.site_images import digests, is_labelled, unseen, with_relatives
from pyvil.progress import say
from pyvil.runs.run import Run, warn_of_unknown_classes
from pyvil.runs.storage import as_run, folder_for, store

#: This much less accurate than in the sources, a model is wrong rather than overconfident.
_WRONG = 0.1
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
    confidence: float = 0.9,
    per_class: bool = False,
    positive: str | None = None,
    sensitivity: float | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> Run:
    """A run with the same weights, a refitted temperature, prediction sets and referrals.

    :param on: ``validation``, ``domains`` (source domains held out in turn) or ``site``. By
        default ``site`` if there is a new one, and otherwise what training used.
    :param data: a site, or data whose domains that the run has never met are the new site. A
        held-out domain counts only if ``domain`` names it or the data holds no source domain.
    :param images: use only this many of the site's, drawn by ``seed``. Those used, and the rest of
        their groups, are no longer scored by ``evaluate``.
    :param coverage: how often a prediction set should hold the true class.
    :param max_error: the error rate allowed among the images that are not referred.
    :param confidence: how sure it must be that ``max_error`` and ``sensitivity`` are kept.
    :param per_class: make sets reach their coverage for each class, not only on average.
    :param positive: for screening, a class of which a share ``sensitivity`` (0.95) gets flagged.

    >>> run = pyvil.calibrate(pyvil.train(data, "erm", "d", steps=40), data, domain="d", images=40)
    >>> len(run.predictions["d"]), run.calibration.fitted_on
    (20, 'site')
    """
    run = as_run(run, device)
    folder = None if out is None else folder_for(out, overwrite, run)
    promises = Promises(coverage, max_error, confidence, per_class, positive, sensitivity)
    promises.check(run.classes)
    if on is not None and on not in _SOURCES:
        raise unknown("calibration source", on, _SOURCES)
    if data is None and domain is not None:
        data = run.provenance.reload()
    data = None if data is None else _load(run, data)
    site = _find_site(run, data, domain)
    on = on or ("site" if site is not None else "domains" if run.record.left_out else "validation")
    if on == "site":
        run, evidence = _use_site(run, site, images, seed, skip_unreadable)
    elif run.adaptation:
        raise PyvilError(
            "this run is adapted to a site, of which source images say nothing: "
            "pass labelled images of that site"
        )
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
    calibration = promises.fit(evidence, calibration, "sample" if on == "site" else "none")
    used = evidence.images[["digest", "label"]].to_numpy().tolist() if on == "site" else []
    facts = {"calibration": [on, coverage, max_error], "site": fingerprint(sorted(used))}
    request = run.record.request.with_facts(**facts, **promises.facts())
    record = replace(run.record, request=request)
    return store(Run(replace(run.predictor, calibration=calibration), record), folder)


def _load(run: Run, data: Any) -> Data:
    """Domains of labelled images, or else the images of one site."""

    def as_site() -> Data:
        sources = data if isinstance(data, list) else [data]
        return load_site(*sources, classes=run.classes, vectors=run.predictor.takes_vectors)

    try:
        whole = load_data(data)
    except PyvilError as error:
        if not is_labelled(site := as_site()).any():
            raise PyvilError(f"no image has a label, and calibrating needs some. {error}") from None
        return site
    # Read as domains, a site's folder 'unlabelled', or its patients' folders, are unknown classes.
    known = whole.table["label"].isin(run.classes)
    if not known.all() and (len(whole.domains) == 1 or not known.any()):
        with suppress(PyvilError):  # They are unknown classes after all, and count as errors.
            return as_site()
    return whole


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
    whole = require_readable(
        run.predictor.read(site), skip or run.predictor.settings.skip_unreadable
    )
    whole = unseen(run, whole)
    usable = whole.select(_random_labels(run, whole))
    site = usable.sample(images, seed) if images else usable
    warn_of_unknown_classes(site, run.classes)
    outputs = run.predictor.infer(site)
    if reference := run.predictor.reference:
        known = reference if run.adaptation else reference.sources()
        known = known.with_site(outputs.embedding, site.table["group"])
        run = Run(replace(run.predictor, reference=known), run.record)
    evidence = run.predictor.prediction(site, outputs, run.sources)
    _warn_if_wrong(run, evidence)
    # Other images of the same patients would flatter the calibration, so they go too.
    spent = whole.select(with_relatives(whole, np.isin(digests(whole), digests(site))))
    return _with_fresh_novelty(without(run, spent), whole), evidence


def _random_labels(run: Run, site: Data) -> np.ndarray:
    """Which labels can be a random sample that the weights know nothing of."""
    usable = is_labelled(site)
    adapted = np.isin(digests(site), run.adaptation.used if run.adaptation else [])
    for rows, why in [
        (find_picks(run, site), "were picked by `suggest`, and are no random sample"),
        (with_relatives(site, adapted), "or their groups were used to adapt this run"),
    ]:
        if count := (usable & rows).sum():
            usable = usable & ~rows
            if not usable.any():
                raise PyvilError(f"these images {why}. Label others, drawn at random.")
            warn(f"{count} labelled images {why}: they are left out")
    if not usable.any():
        raise PyvilError("no image of the site has a label, and calibrating needs some")
    return usable


def _warn_if_wrong(run: Run, evidence: Prediction) -> None:
    accuracy, bar = evidence.correct.double().mean().item(), majority_baseline(evidence)
    comparison = f"always guessing the commonest class scores {bar:.0%}"
    if (scored := run.record.scored) and (rows := scored.images["role"] == "source").any():
        at_home = scored.select(rows).correct.double().mean().item()
        if at_home - _WRONG > bar:
            bar, comparison = at_home - _WRONG, f"it scores {at_home:.0%} in the sources"
    if accuracy < bar and not run.adaptation:
        warn(
            f"the model is {accuracy:.0%} accurate at this site, where {comparison}. Calibrating "
            "changes no prediction: `pyvil adapt` uses the same labels to correct them."
        )


def _with_fresh_novelty(run: Run, site: Data) -> Run:
    """The site has become familiar, which its saved predictions must show."""
    scored, reference = run.record.scored, run.predictor.reference
    if scored is None or scored.novelty is None or reference is None:
        return run
    rows = {digest: row for row, digest in enumerate(digests(site))}
    found = scored.images["digest"].map(rows)
    if not (stale := found.notna().to_numpy(copy=True)).any():
        return run
    outputs = run.predictor.infer(site.select(found[stale].astype(int)))
    novelty = scored.novelty.masked_scatter(
        torch.tensor(stale), reference.novelty(outputs.embedding)
    )
    return Run(run.predictor, replace(run.record, scored=replace(scored, novelty=novelty)))


def without(run: Run, spent: Data) -> Run:
    """The run, never again scored on these images, wherever and under whatever name they lie."""
    used, scored = set(digests(spent)), run.record.scored
    if scored is not None and "digest" in scored.images:
        scored = scored.select(~scored.images["digest"].isin(used))
    elif scored is not None:  # Format 1 kept no digests, but an image's prediction gives it away.
        distance = torch.cdist(run.predictor.infer(spent).log_probs, scored.raw_log_probs).numpy()
        names = [
            np.array([PurePath(p).name for p in t["path"]]) for t in (spent.table, scored.images)
        ]
        # Other hardware rounds differently, so a namesake may be a little further off.
        excess = distance - np.where(np.equal.outer(*names), 0.02, 1e-4)
        scored = scored.select(~np.isin(range(len(scored)), excess.argmin(1)[excess.min(1) < 0]))
    provenance = replace(run.provenance, fitted=run.provenance.fitted | used)
    findings = run.record.findings.spending(used)
    record = replace(run.record, provenance=provenance, scored=scored, findings=findings)
    return Run(run.predictor, record)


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
