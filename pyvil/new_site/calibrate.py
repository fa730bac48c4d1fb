"""Refitting a run's temperature, and giving it prediction sets and a referral threshold."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.metrics import group_codes
from pyvil.analysis.novelty import meeting, stragglers
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.safeguards import Promises, majority_baseline, warn_of_lost_safeguards
from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError, listing, unknown, warn
from pyvil.files import fingerprint
from pyvil.fitting.partition import check_sources, repartition
from pyvil.fitting.produce import (
    fitted_temperature,
    predict_left_out,
    require_untouched_backbone,
    source_evidence,
)
from pyvil.progress import say
from pyvil.runs.chain import Step
from pyvil.runs.each_finding import calibrate_each, for_panels
from pyvil.runs.ensembles import Ensemble, open_trained
from pyvil.runs.folder import RunFolder
from pyvil.runs.ledger import CALIBRATION
from pyvil.runs.run import Run
from pyvil.runs.run_format import MANIFEST
from pyvil.runs.scoring import Scored, score_site
from pyvil.runs.site import Site
from pyvil.runs.storage import folder_for, store

#: This much less accurate than in the sources, a model is wrong rather than overconfident.
_WRONG = 0.1
_SOURCES = {
    "validation": "source validation images",
    "domains": "images of source domains held out in turn",
    "site": "labelled images of the new site",
}


@for_panels(calibrate_each)
def calibrate(
    run: Run | Ensemble | str | Path,
    data: Any = None,
    *more: Any,
    on: str | None = None,
    domain: str | None = None,
    images: int | None = None,
    coverage: float = 0.9,
    max_error: float | None = None,
    confidence: float = 0.9,
    per_class: bool = False,
    positive: str | None = None,
    sensitivity: float | None = None,
    new_patients: bool = False,
    refer_all: bool = False,
    seed: int = 0,
    skip_unreadable: bool = False,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> Any:
    """The run or ensemble with a refitted temperature, prediction sets and referrals.

    :param on: ``validation``, ``domains`` (source domains held out in turn) or ``site``. By
        default ``site`` if there is a new one, and otherwise what training used.
    :param data: a site, with any ``more`` of its files; or data whose domains that the run has
        never met are the new site. A held-out domain counts only if ``domain`` names it or the
        data holds no source domain.
    :param images: use only this many of the site's, drawn by ``seed``. Those used, and the rest of
        their groups, are no longer scored by ``evaluate``.
    :param coverage: how often a prediction set should hold the true class.
    :param max_error: the error rate allowed among the images that are not referred. By default
        5%, or else the tightest limit that the labels support.
    :param confidence: how sure it must be that ``max_error`` and ``sensitivity`` are kept.
    :param per_class: make sets reach their coverage for each class, not only on average.
    :param positive: for screening, a class of which a share ``sensitivity`` gets flagged: by
        default 95%, or else the most that the labels support.
    :param new_patients: as for :func:`pyvil.check`.
    :param refer_all: save the run in ``out`` even if it refers every image.

    >>> run = pyvil.calibrate(pyvil.train(data, "erm", "d", steps=40), data, domain="d", images=40)
    >>> len(run.predictions["d"]), run.calibration.fitted_on
    (20, 'site')
    """
    run = open_trained(run, device)
    first = run.members[0]
    folder = folder_for(out, overwrite, run) if out is not None and isinstance(run, Run) else None
    promises = Promises(coverage, max_error, confidence, per_class, positive, sensitivity)
    promises.check(run.target)
    if on is not None and on not in _SOURCES:
        raise unknown("calibration source", on, _SOURCES)
    if data is None and domain is not None:
        data = first.provenance.reload()
    data = None if data is None else _read(run, [data, *more] if more else data)
    site = _find_site(run, data, domain)
    has_left_out = isinstance(run, Run) and run.record.left_out is not None
    keeps_temperature = on is None and site is None and run.calibration.fitted_on == "model"
    on = on or ("site" if site is not None else "domains" if has_left_out else "validation")
    settings: dict[str, Any] = {"on": on, "promises": promises.facts(), "limit": max_error}
    before, guarantee = run.calibration, "none"
    if on == "site":
        settings["drawn_by"] = "content" if out is None or overwrite else _drawn_by(Path(out))
        scored = _score(run, site, skip_unreadable)
        rows = _draw(scored, images, seed, settings["drawn_by"])
        guarantee = "none" if scored.site.has_unchecked_patients and not new_patients else "sample"
        settings["guarantee"] = guarantee
        step = Step("calibrate", settings, _digests(scored.site.data.select(rows)))
        audit = scored.audit and asdict(scored.audit)
        step = replace(step, found={"site": listing(scored.sample.domains), "audit": audit})
        run, evidence = _use_site(_with_step(run, step), scored, rows)
    elif any(member.adaptation for member in run.members):
        raise PyvilError(
            "this run is adapted to a site, of which source images say nothing: "
            "pass labelled images of that site"
        )
    elif domain is not None or images is not None:
        raise PyvilError("`domain` and `images` choose a new site's images, so `on` must be site")
    else:
        run, evidence = _use_sources(run, data, on)
        run = _with_step(run, Step("calibrate", settings))

    say(f"Calibrating on {len(evidence):,} {_SOURCES[on]}")
    calibration = (
        Calibration(fitted_on="model") if keeps_temperature else fitted_temperature(evidence, on)
    )
    calibration = promises.fit(evidence, calibration, guarantee)
    warn_of_lost_safeguards(before, calibration, "the new run")
    found = {"calibration": asdict(calibration), "images": len(evidence), "labels": len(evidence)}
    members = [Run(member.predictor, member.record.finding(**found)) for member in run.members]
    is_finished = folder is not None and folder.is_finished(members[0].record.chain)
    if calibration.refers_everything and out is not None and not refer_all and not is_finished:
        raise PyvilError(
            "the run would refer every image, so it was not saved. Label more, allow a higher "
            "`max_error`, or pass `refer_all` to save it all the same."
        )
    if isinstance(run, Run):
        predictor = replace(run.predictor, calibration=calibration)
        return store(Run(predictor, members[0].record), folder)
    joined = Ensemble(tuple(store(member, None) for member in members), calibration)
    if out is not None:
        joined.save(out, overwrite)
    return joined


def _drawn_by(out: Path) -> str:
    """A finished run keeps the way in which it drew its images."""
    members = sorted(out.glob(f"[0-9]*/{MANIFEST}"))  # Those of an ensemble.
    finished = RunFolder(members[0].parent if members else out).finished()
    return finished.steps[-1].settings.get("drawn_by", "content") if finished else "content"


def _with_step(run: Run | Ensemble, step: Step) -> Run | Ensemble:
    members = tuple(Run(member.predictor, member.record.then(step)) for member in run.members)
    return members[0] if isinstance(run, Run) else Ensemble(members)


def _digests(sample: Data) -> dict[str, str]:
    labels = sample.table.assign(digest=[example.digest for example in sample.examples])
    labels = labels.sort_values(["digest", "label"])
    return {
        "site": fingerprint(labels[["digest", "label"]].to_numpy().tolist()),
        "groups": fingerprint(group_codes(labels["group"]).tolist()),
        "patients": fingerprint(labels[["digest", "group"]].to_numpy().tolist()),
    }


def _read(run: Run | Ensemble, files: Any) -> Data:
    try:
        return run.read_labelled(files)
    except PyvilError as error:
        raise PyvilError(f"calibrating needs labelled images: {error}") from error


def _find_site(run: Run | Ensemble, data: Data | None, domain: str | None) -> Data | None:
    if data is None:
        return None
    if domain is not None:
        return data[domain]
    others = [name for name in data.domains if name not in run.sources]
    if others != data.domains:  # The training data, whose held-out domain must stay untouched.
        others = [name for name in others if name not in run.holdout]
    return data[others] if others else None


def _score(run: Run | Ensemble, given: Data | None, skip: bool) -> Scored:
    if given is None:
        raise PyvilError("there is no new site: pass its labelled images, or name it with `domain`")
    if sources := [name for name in given.domains if name in run.sources]:
        raise PyvilError(
            f"'{sources[0]}' is a source domain, not a new site. Set `on` to validation."
        )
    site = run.site_of(given, skip).without_sources()
    # The earlier calibration is replaced whole, so its labels may serve again.
    return score_site([run], site, allowing=CALIBRATION)[0].insist("calibrate on")


def _draw(scored: Scored, images: int | None, seed: int, drawn_by: str) -> np.ndarray:
    """The rows that calibrate, in an order that owes nothing to the table's."""
    if (images is not None and images < 1) or not 0 <= seed < 2**32:
        raise PyvilError("`images` must be at least 1, and `seed` must not be negative")
    digests, rows = scored.site.data.digests, np.flatnonzero(scored.is_fair)
    if drawn_by == "content":
        rows = rows[digests[rows].argsort(kind="stable")]
    rows = rows[np.random.RandomState(seed).permutation(len(rows))[:images]]
    return rows[digests[rows].argsort(kind="stable")]


def _use_site(
    run: Run | Ensemble, scored: Scored, rows: np.ndarray
) -> tuple[Run | Ensemble, Prediction]:
    """Predict those images as familiar ones, and strike them from what the run is judged on."""
    site, sample = scored.site, scored.site.data.select(rows)
    # Other images of the same patients would flatter the calibration, so they go too.
    spent = site.with_relatives(np.isin(site.data.pictures, sample.pictures))
    members = tuple(_having_met(member, site, sample, spent) for member in run.members)
    run = members[0] if isinstance(run, Run) else Ensemble(members)
    evidence = run.prediction_of(sample, run.infer(sample))
    _warn_if_wrong(members[0], evidence)
    return run, evidence


def _having_met(run: Run, site: Site, sample: Data, spent: np.ndarray) -> Run:
    """The run, to which the site is familiar, and which is never again scored on ``spent``."""
    predictor, data = run.predictor, run.predictor.reading.apply(site.data)
    if (reference := predictor.reference) or run.record.ledger.summarised:
        known = reference if run.adaptation or not reference else reference.sources()
        embeddings = predictor.infer(sample).embedding
        # Neither junk nor a class that the run lacks may become familiar.
        belongs = ~stragglers(known, embeddings) & (sample.codes("label", run.classes) >= 0)
        if belongs.any():
            known = meeting(known, embeddings[belongs], sample.table["group"][belongs])
        predictor = replace(predictor, reference=known)
    record = run.record.having_used(data.select(spent), CALIBRATION)
    # What is left of a held-out domain is scored again, since its novelty has changed.
    left = site.scorable() & ~spent & data.table["domain"].isin(run.holdout).to_numpy()
    if left.any():
        rest = data.select(left)
        record = record.rescoring(predictor.prediction(rest, predictor.infer(rest), run.sources))
    return Run(predictor, record)


def _use_sources(
    run: Run | Ensemble, data: Data | None, on: str
) -> tuple[Run | Ensemble, Prediction]:
    if on == "domains" and isinstance(run, Ensemble):
        raise PyvilError(
            "an ensemble cannot leave its sources out: calibrate it on a site's labels"
        )
    if isinstance(run, Run) and on == "domains" and run.record.left_out is None:
        run = _retrain_without_each(run, data)
    elif data is not None and data.fingerprints() != run.members[0].provenance.fingerprints:
        warn("the data given is not used: source images come from the run's own predictions")
    return run, source_evidence(run, on)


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


def _retrain_without_each(run: Run, data: Data | None) -> Run:
    config = replace(run.record.config, runtime={"device": str(run.predictor.learner.device)})
    require_untouched_backbone(run)
    check_sources(run.sources, config, leaving_one_out=True)
    partition = repartition(
        run, (run.provenance.reload() if data is None else data)[run.sources], config
    )
    if (left_out := predict_left_out(run, config, partition, run.target, None)) is None:
        raise PyvilError("no source can be left out: they share no class, or all their patients")
    return Run(run.predictor, replace(run.record, left_out=left_out))
