"""Fitting a run to one new site."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyvil.analysis.calibration import Calibration, fit_temperature
from pyvil.analysis.findings import Adaptation
from pyvil.analysis.herding import stands_for
from pyvil.analysis.novelty import meeting, stragglers
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.safeguards import Promises, warn_of_lost_safeguards
from pyvil.data.audit import require_readable
from pyvil.data.indexing.merging import UNNAMED_SITE
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, listing, unknown, warn
from pyvil.files import fingerprint
from pyvil.fitting.source_findings import summarise
from pyvil.models.sites import SiteModel, Summary
from pyvil.new_site.class_mix import read_mix
from pyvil.new_site.site_fit import SiteFit, notes_on
from pyvil.progress import say
from pyvil.runs.anonymity import names_in
from pyvil.runs.chain import Step
from pyvil.runs.ledger import ADAPTATION, TRAINING
from pyvil.runs.predictor import Predictor
from pyvil.runs.run import Run
from pyvil.runs.site import Site
from pyvil.runs.sources import Sources
from pyvil.runs.storage import already_made, as_run, folder_for, store

#: Below this many images, the user is told that they were few.
_FEW = 50


def adapt(
    run: Run | str | Path,
    *site: Any,
    class_mix: Mapping[Any, float] | str | None = None,
    new_patients: bool = False,
    domain: str | None = None,
    labels: int | None = None,
    data: Any = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    device: str = "auto",
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **promises: Any,
) -> Run:
    """A run for one site, from its unlabelled images, its class mix, some labels, or all three.

    With labels it is cross-validated and calibrated too; ``adaptation`` says what came of it.
    The labels of a random sample from :func:`pyvil.suggest` are withheld, and score the result.
    A run that was adapted before starts afresh, so pass all that the site has given.

    :param site: what :func:`pyvil.load_site` takes: folders, CSV files, tables or arrays.
    :param class_mix: each class's share or count at the site, as a dict or as ``"a=3,b=1"``.
        It may come alone, without images.
    :param new_patients: as for :func:`pyvil.check`.
    :param domain: in place of ``site``, rehearse on this held-out domain.
    :param labels: how many of that domain's labels to show, drawn by ``seed``.
    :param data: the run's data, if it has moved. A rehearsal needs it, and so does a run
        that keeps nothing of its sources.
    :param promises: ``coverage``, ``max_error``, ``confidence``, ``per_class``, ``positive`` and
        ``sensitivity``, as for :func:`pyvil.calibrate`.

    >>> run = pyvil.train(data, "erm", "d", steps=20)
    >>> pyvil.adapt(run, domain="d", data=data, class_mix="0=1,1=1,2=1").adaptation.given
    '60 images, none of them labelled, and their class mix'
    """
    run = as_run(run, device)
    folder = None if out is None else folder_for(out, overwrite, run)
    if strange := sorted(promises.keys() - vars(Promises()).keys()):
        raise unknown("setting", strange[0], vars(Promises()))
    wanted = Promises(**promises)
    wanted.check(run.target)
    mix = None if class_mix is None else read_mix(class_mix, run.classes)
    settings: dict[str, Any] = {"class_mix": None if mix is None else mix.tolist(), "seed": seed}
    settings |= {"promises": wanted.facts(), "limit": wanted.max_error}
    if mix is not None and not site and domain is None and labels is None:
        _refuse_promises(wanted)
        run = Run(run.predictor, run.record.then(Step("adapt", settings, {"site": None})))
        return store(_for_mix(_with_sources(run, data, None), mix), folder)
    found = run.open_site(
        site, domain=domain, labels=labels, data=data, seed=seed, skip_unreadable=skip_unreadable
    )
    found = replace(found, is_locked=False) if new_patients else found
    settings["unchecked_patients"] = found.has_unchecked_patients
    run = Run(run.predictor, run.record.then(Step("adapt", settings, _digests(found))))
    found = found.hiding(found.sampled)
    _check_site(found, run.classes, mix, wanted)
    if finished := already_made(run, folder):
        return finished
    say(f"Adapting to {len(found):,} images")
    return store(_adapted(_with_sources(run, data, domain), found, mix, wanted, seed), folder)


def _digests(site: Site) -> dict[str, str | None]:
    files = [example.digest for example in site.data.examples]
    return {
        "site": fingerprint(files, site.data.table[["label", "group"]].to_numpy().tolist()),
        "picks": fingerprint(site.picked.tolist()),
        "sample": fingerprint(site.sampled.tolist()) if site.sampled.any() else None,
    }


def _check_site(site: Site, classes: list[str], mix: Tensor | None, wanted: Promises) -> None:
    if len(site) < 2:
        raise PyvilError("one image says nothing of a site. Pass more: about 100 serve well.")
    never = [] if mix is None else [name for name, share in zip(classes, mix) if not share]
    if absent := [name for name in never if name in site.data.classes]:
        raise PyvilError(
            f"the class mix gives '{absent[0]}' 0, but the site has images labelled so"
        )
    if not site.data.labelled.any():
        _refuse_promises(wanted)


def _refuse_promises(wanted: Promises) -> None:
    if names := [f"`{n}`" for n, value in vars(wanted).items() if value != getattr(Promises, n)]:
        raise PyvilError(f"{listing(names)} would be ignored: there are no labels to calibrate on")


def _unadapted(run: Run) -> Predictor:
    """What the run predicted with before it met any site, less its calibration."""
    predictor, learner = run.predictor, run.predictor.learner.at_site(None)
    assert predictor.sources is not None
    if predictor.settings.site_model:
        learner = predictor.sources.at_unseen_site(learner, bool(run.guide.gaussian().scale))
    reference = predictor.reference and predictor.reference.sources()
    return replace(predictor, learner=learner, calibration=Calibration(), reference=reference)


def _votes(unadapted: Predictor, embeddings: Tensor) -> Tensor:
    """The probabilities at an unseen site, also for a method whose own do not allow for one."""
    assert unadapted.sources is not None
    learner = unadapted.sources.at_unseen_site(unadapted.learner, is_bayesian=True)
    return replace(unadapted, learner=learner).read_out(embeddings).log_probs.exp()


def _for_mix(run: Run, mix: Tensor) -> Run:
    """The run for an unseen site, of which only the class mix is known."""
    predictor = _unadapted(run)
    assert predictor.sources is not None
    learner = predictor.sources.at_unseen_site(predictor.learner, is_bayesian=True, mix=mix)
    predictor = replace(predictor, learner=learner, calibration=Calibration(fitted_on="model"))
    notes = warn_of_lost_safeguards(run.calibration, predictor.calibration, "the adapted run")
    shares = dict(zip(run.classes, mix.tolist()))
    adaptation = Adaptation(UNNAMED_SITE, 0, 0, 0, shares, True, 0.0, 0.0, notes=notes)
    record = replace(run.record, weights=learner.digest(), scored=None)
    return Run(predictor, record.finding(adaptation=asdict(adaptation)))


def _adapted(run: Run, site: Site, mix: Tensor | None, wanted: Promises, seed: int) -> Run:
    unadapted, is_bayesian = _unadapted(run), bool(run.guide.gaussian().scale)
    sources, before = unadapted.reference, unadapted.infer(site.data)
    site = site.recognising_picks(before.embedding)
    data, labelled, picked = site.data, site.data.labelled, site.picked
    codes = torch.from_numpy(data.codes("label", run.classes))
    # Junk must neither shape the fit nor become familiar; nor must a class that the run lacks.
    belongs = np.where(labelled, codes.numpy() >= 0, ~stragglers(sources, before.embedding))
    reference = meeting(sources, before.embedding[belongs], data.table["group"][belongs])
    base = replace(unadapted, learner=unadapted.learner.at_site(None), reference=reference)
    votes = _votes(unadapted, before.embedding)
    fit = SiteFit(base, data, before.embedding.float(), votes, belongs, mix)
    posterior = fit.posterior(belongs, codes)
    predictor = fit.predictor(posterior, is_bayesian)
    after = predictor.prediction(data, predictor.infer(data), run.sources)

    sample, score = None, None
    if labelled.any():
        validated = fit.cross_validate(predictor, seed)
        if (random := ~picked[labelled]).any():
            sample = validated.select(random)
            score = _score(sample, (before.log_probs.argmax(1) == codes)[labelled & ~picked])
        weights = stands_for(before.embedding, labelled) if picked.any() else None
        spread = fit.priors.temperature_spread
        temperature = fit_temperature(validated.raw_log_probs, validated.labels, weights, spread)
        guarantee = "cross-validation" if sample and not site.has_unchecked_patients else "none"
        calibration = wanted.fit(sample or validated, Calibration(temperature, "site"), guarantee)
    else:
        calibration = fit.unlabelled_calibration(predictor, posterior)

    predicted = after.raw_log_probs.argmax(1)
    shares = predicted.bincount(minlength=len(run.classes)) / len(site) if mix is None else mix
    adaptation = Adaptation(
        site=data.domains[0],
        images=len(site),
        labels=int(labelled.sum()),
        picked=int(picked.sum()),
        mix=dict(zip(run.classes, shares.tolist())),
        mix_given=mix is not None,
        strength=posterior.strength,
        changed=(predicted != before.log_probs.argmax(1)).double().mean().item(),
        score=score,
        shift_variance=posterior.shift_variance,
        withheld=int((site.sampled & (site.hidden != "")).sum()),
    )
    notes = _notes(adaptation, int((~belongs & ~labelled).sum())) + notes_on(posterior)
    for note in notes:
        warn(note)
    notes += warn_of_lost_safeguards(run.calibration, calibration, "the adapted run")

    used = site.with_relatives(labelled)
    withheld = _withheld_labels(run, site)
    after = replace(after, images=after.images.assign(label=withheld))
    rows = (withheld != "") & ~used & (site.uses == "")
    scored = after.select(rows) if rows.any() else sample
    names = run.record.names and run.record.names | names_in(data)
    record = replace(run.record, weights=predictor.learner.digest(), scored=None, names=names)
    record = record.having_used(data.select(used), ADAPTATION).scoring(scored)
    found = asdict(replace(adaptation, notes=notes))
    record = record.finding(adaptation=found, images=len(site), labels=adaptation.labels)
    return Run(replace(predictor, calibration=calibration), record)


def _with_sources(run: Run, data: Any, rehearsed: str | None) -> Run:
    """A run that has no model of its sources gets one, from what it kept or from their data."""
    if run.predictor.sources:
        return run
    predictor = replace(run.predictor, learner=run.predictor.learner.at_site(None))
    if (kept := predictor.reference) and kept.labels is not None:
        return Run(
            replace(run.predictor, sources=_from_reference(predictor, run.sources)), run.record
        )
    try:
        data = run.provenance.reload() if data is None else load_data(data)
    except PyvilError as error:
        raise PyvilError(
            f"this run keeps no summary of its sources, so adapting it needs them: {error}"
        ) from error
    data = data[run.sources or [name for name in data.domains if name != rehearsed]]
    data = require_readable(
        run.predictor.read(data.select(data.table["label"].isin(run.classes))), skip=True
    )
    if len(data.classes) < 2:
        raise PyvilError(f"the data lacks the run's classes: {listing(run.classes)}")
    say(f"Summarising {len(data):,} source images, which this run did not keep")
    is_trained = run.record.ledger.uses(data) == TRAINING
    train = data.select(is_trained) if is_trained.any() else data
    validation = data.select(~is_trained & is_trained.any())
    predictor, findings = summarise(predictor, run.record.config, train, validation)
    return Run(predictor, run.record.finding(**findings))


def _from_reference(predictor: Predictor, names: list[str]) -> Sources:
    """From the few hundred embeddings of each source that serve its novelty."""
    kept, classes = predictor.reference and predictor.reference.sources(), len(predictor.classes)
    assert kept and kept.labels is not None and kept.domains is not None
    x, y, domains = kept.embeddings.float(), kept.labels, kept.domains
    summary = Summary.total(
        Summary.of(name, x[domains == index], y[domains == index], classes)
        for index, name in zip(domains.unique(), names)
    )
    return Sources.fit(SiteModel.fit(summary), predictor.learner, x, y, torch.ones(classes))


def _score(sample: Prediction, right_before: Tensor) -> dict[str, float]:
    low, high = sample.accuracy_interval()
    accuracy, unadapted = (hits.double().mean().item() for hits in (sample.correct, right_before))
    return {
        "n": len(sample),
        "accuracy": accuracy,
        "low": low,
        "high": high,
        "unadapted": unadapted,
    }


def _withheld_labels(run: Run, site: Site) -> np.ndarray:
    """Labels that only score the result: the site's hidden ones, or else the run's held-out."""
    scored = run.record.scored
    if site.hidden.any() or scored is None:
        return site.hidden
    saved = dict(zip(scored.images["digest"], scored.images["label"]))
    return np.array([saved.get(digest, "") for digest in site.data.digests], dtype=object)


def _notes(adaptation: Adaptation, left_out: int) -> list[str]:
    notes = []
    if adaptation.images < _FEW:
        notes.append(
            f"{adaptation.images} images are few, so the run falls back towards the unadapted "
            f"model: it applies {adaptation.strength:.0%} of the correction. About 100 serve well."
        )
    if left_out:
        notes.append(
            f"{left_out} images look like neither the sources nor the rest of the site. They "
            "are left out, and images like them stay novel."
        )
    if adaptation.picked and not adaptation.withheld:
        notes.append(
            f"{adaptation.picked} labelled images were picked by `suggest`, and are no random "
            "sample: they adapt the run, but no score or guarantee rests on them."
        )
    if (score := adaptation.score) and score["unadapted"] > score["high"]:
        notes.append("cross-validation finds the unadapted run more accurate here: prefer it.")
    return notes
