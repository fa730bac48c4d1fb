"""Fitting a run to one new site."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyvil.analysis.calibration import Calibration, fit_temperature
from pyvil.analysis.findings import Adaptation
from pyvil.analysis.herding import stands_for
from pyvil.analysis.metrics import group_codes
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.safeguards import Promises, warn_of_lost_safeguards
from pyvil.data.audit import require_readable
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, listing, unknown, warn
from pyvil.files import fingerprint
from pyvil.fitting.source_findings import summarise
from pyvil.methods.learner import Learner
from pyvil.models.layers import SiteEffect
from pyvil.models.sites import SitePosterior, SourcePrior, infer_site, rehearse
from pyvil.new_site.class_mix import read_mix
from pyvil.progress import progress, say
from pyvil.runs.anonymity import anonymous, names_in
from pyvil.runs.ledger import ADAPTATION, TRAINING
from pyvil.runs.predictor import Predictor
from pyvil.runs.run import Run
from pyvil.runs.site import Site
from pyvil.runs.storage import as_run, folder_for, store
from pyvil.training.isolation import isolated

_FOLDS, _MOST_UNLABELLED = 5, 2000
#: Below this strength, the user is told that the images were few.
_WEAK = 0.75


def adapt(
    run: Run | str | Path,
    *site: Any,
    class_mix: Mapping[Any, float] | str | None = None,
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
    A run that was adapted before starts afresh, so pass all that the site has given.

    :param site: what :func:`pyvil.load_site` takes: folders, CSV files, tables or arrays.
    :param class_mix: each class's share or count at the site, as a dict or as ``"a=3,b=1"``.
    :param domain: in place of ``site``, rehearse on this held-out domain.
    :param labels: how many of that domain's labels to show, drawn by ``seed``.
    :param data: the run's data, if it has moved. Only a rehearsal and a run of format 1 need it.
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
    wanted.check(run.classes)
    mix = None if class_mix is None else read_mix(class_mix, run.classes)
    found = run.open_site(
        site, domain=domain, labels=labels, data=data, seed=seed, skip_unreadable=skip_unreadable
    )
    _check_site(found, run.classes, mix, wanted)
    table = found.data.table
    content = [e.digest for e in found.data.examples], table[["label", "group"]].to_numpy().tolist()
    asked = [fingerprint(*content), None if mix is None else mix.tolist(), seed, wanted.facts()]
    facts = {"picks": fingerprint(found.picked.tolist()), "limit": wanted.max_error}
    request = run.record.request.with_facts(adaptation=asked, **facts)
    if folder and folder.is_finished(request):
        return store(Run(run.predictor, replace(run.record, request=request)), folder)

    say(f"Adapting to {len(found):,} images")
    adapted = _adapted(_with_summary(run, data, domain), found, mix, wanted, seed)
    return store(Run(adapted.predictor, replace(adapted.record, request=request)), folder)


def _check_site(site: Site, classes: list[str], mix: Tensor | None, wanted: Promises) -> None:
    if len(site) < 2:
        raise PyvilError("one image says nothing of a site. Pass more: about 100 serve well.")
    never = [] if mix is None else [name for name, share in zip(classes, mix) if not share]
    if absent := [name for name in never if name in site.data.classes]:
        raise PyvilError(
            f"the class mix gives '{absent[0]}' 0, but the site has images labelled so"
        )
    if wanted != Promises() and not site.data.labelled.any():
        names = [f"`{n}`" for n, value in vars(wanted).items() if value != getattr(Promises, n)]
        raise PyvilError(
            f"{listing(names)} would be ignored: the site has no labels to calibrate on"
        )


def _adapted(run: Run, site: Site, mix: Tensor | None, wanted: Promises, seed: int) -> Run:
    assert run.predictor.reference is not None
    sources, learner = run.predictor.reference.sources(), run.predictor.learner.at_site(None)
    base = replace(run.predictor, learner=learner, calibration=Calibration(), reference=sources)
    before = base.infer(site.data)
    site = site.recognising_picks(before.embedding)
    data, labelled, picked = site.data, site.data.labelled, site.picked
    codes = torch.from_numpy(data.codes("label", run.classes))
    # Junk must neither shape the fit nor become familiar; nor must a class that the run lacks.
    belongs = np.where(labelled, codes.numpy() >= 0, ~sources.stragglers(before.embedding))
    fit = _Fitter(base, before.embedding, belongs, mix, seed)
    posterior = fit(belongs, codes)
    reference = sources.with_site(before.embedding[belongs], data.table["group"][belongs])
    predictor = replace(base, learner=fit.learner(posterior), reference=reference)
    after = predictor.prediction(data, predictor.infer(data), run.sources)

    sample, score = None, None
    if labelled.any():
        validated = _cross_validate(predictor, data, fit, seed)
        if (random := ~picked[labelled]).any():
            sample = validated.select(random)
            score = _score(sample, (before.log_probs.argmax(1) == codes)[labelled & ~picked])
        weights = stands_for(before.embedding, labelled) if picked.any() else None
        temperature = fit_temperature(validated.raw_log_probs, validated.labels, weights, 0.75)
        guarantee = "cross-validation" if sample else "none"
        calibration = wanted.fit(sample or validated, Calibration(temperature, "site"), guarantee)
    else:
        calibration = fit.rehearsed()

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
    )
    notes = _notes(adaptation, int((~belongs & ~labelled).sum()))
    for note in notes:
        warn(note)
    notes += warn_of_lost_safeguards(run.calibration, calibration, "the adapted run")

    used = site.with_relatives(labelled)
    ledger = run.record.ledger.recording(data.select(used), ADAPTATION)
    withheld = _withheld_labels(run, site)
    after = replace(after, images=after.images.assign(label=withheld))
    rows = (withheld != "") & ~used & (site.uses == "")
    scored = after.select(rows) if rows.any() else sample
    record = replace(
        run.record,
        weights=predictor.learner.digest(),
        ledger=ledger,
        scored=scored and anonymous(scored, ledger),
        findings=replace(run.record.findings, adaptation=replace(adaptation, notes=notes)),
        names=run.record.names and run.record.names | names_in(data),
    )
    return Run(replace(predictor, calibration=calibration), record)


def _with_summary(run: Run, data: Any, rehearsed: str | None) -> Run:
    """A run of format 1, or one made from modules, has yet to summarise its sources."""
    if run.predictor.reference and run.predictor.reference.labels is not None:
        return run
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
    if run.record.request.config.trains_backbone:
        fresh = data.select(run.record.ledger.uses(data) != TRAINING)
        data = fresh if fresh.classes == data.classes else data
    say(f"Summarising {len(data):,} source images, which this run did not keep")
    reference, findings = summarise(run.predictor, data)
    return Run(replace(run.predictor, reference=reference), replace(run.record, findings=findings))


class _Fitter:
    """Fits the model of a site to any part of one site's images."""

    def __init__(
        self,
        base: Predictor,
        embeddings: Tensor,
        belongs: np.ndarray,
        mix: Tensor | None,
        seed: int,
    ) -> None:
        known, learner = base.reference, base.learner
        assert known is not None and known.labels is not None and known.domains is not None
        self.embeddings, self.mix, self.seed = embeddings.float(), mix, seed
        self.base, self.belongs = learner, belongs
        self.sources = known.embeddings.float(), known.labels, known.domains
        with torch.no_grad():
            network = learner.model.at(next(iter(learner.guide.gaussian().draws(0))))
            self.head = lambda x: network.eval().read_out(x.to(learner.device))[0].cpu()
            self.prior = SourcePrior.fit(*self.sources, self.head(self.sources[0]))

    def __call__(self, rows: np.ndarray, labels: Tensor) -> SitePosterior:
        # The site is in the order of its digests, so its first images are a random sample.
        unlabelled = labels.numpy() < 0
        rows = rows & self.belongs & (~unlabelled | (unlabelled.cumsum() <= _MOST_UNLABELLED))
        with isolated():
            x = self.embeddings[rows]
            return infer_site(self.prior, self.head, x, labels[rows], self.mix, self.seed)

    def learner(self, posterior: SitePosterior) -> Learner:
        found = posterior.effect
        effect = SiteEffect(*found.weight.shape)
        values = {"shift": found.shift, "scale": found.scale}
        effect.load_state_dict(
            values | {"effect.weight": found.weight.T, "effect.bias": found.bias}
        )
        return self.base.at_site(effect)

    def rehearsed(self) -> Calibration:
        """For a site with no labels: the temperature that the sources would have needed."""
        with isolated():
            parts = list(
                rehearse(self.prior, *self.sources, len(self.embeddings), self.mix is not None)
            )
        if not parts:
            return Calibration()
        logits, labels = map(torch.cat, zip(*parts))
        # Adapting feeds on its own predictions, so the sources may soften them but never sharpen.
        return Calibration(max(1.0, fit_temperature(logits, labels)), "domains")


def _cross_validate(predictor: Predictor, site: Data, fit: _Fitter, seed: int) -> Prediction:
    """Each labelled image, predicted by a fit that met neither it nor its group."""
    labelled, groups = site.labelled, group_codes(site.table["group"])
    codes = torch.from_numpy(site.codes("label", predictor.classes))
    names = np.random.default_rng(seed).permutation(np.unique(groups[labelled]))
    folds = [np.isin(groups, each) for each in np.array_split(names, min(_FOLDS, len(names)))]
    parts = []
    with progress("Cross-validating", len(folds)) as advance:
        for fold in folds:
            # A site of one group can only lend its images, and hide their labels.
            rest = fold if fold.all() else ~fold
            posterior = fit(rest, codes.masked_fill(torch.from_numpy(fold), -1))
            blind, held = replace(predictor, learner=fit.learner(posterior)), fold & labelled
            outputs = blind.read_out(fit.embeddings[held])
            parts.append(blind.prediction(site.select(held), outputs, ()))
            advance(1)
    order = np.concatenate([np.flatnonzero(fold & labelled) for fold in folds]).argsort()
    validated = Prediction.concatenate(parts).select(order)
    return replace(validated, images=validated.images.assign(role="cross-validated"))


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
    """Labels that only score the result: a rehearsal's, or those of the run's held-out images."""
    scored = run.record.scored
    if site.hidden.any() or scored is None:
        return site.hidden
    saved = dict(zip(scored.images["digest"], scored.images["label"]))
    return np.array([saved.get(example.digest, "") for example in site.data.examples], dtype=object)


def _notes(adaptation: Adaptation, stragglers: int) -> list[str]:
    notes, (commonest, share) = [], max(adaptation.mix.items(), key=lambda item: item[1])
    if adaptation.strength < _WEAK:
        notes.append(
            f"{adaptation.images} images are few, so the run falls back towards the unadapted "
            f"model: it applies {adaptation.strength:.0%} of the correction. About 100 serve well."
        )
    if share > (1 + 1 / len(adaptation.mix)) / 2 and not adaptation.mix_given:
        notes.append(
            f"the site looks mostly one class ({share:.0%} '{commonest}'), so the run falls back "
            "towards the unadapted model: what that class explains is not removed as a shift. "
            "If you know the class mix, give it."
        )
    if stragglers:
        notes.append(
            f"{stragglers} images look like neither the sources nor the rest of the site. They "
            "are left out, and images like them stay novel."
        )
    if adaptation.picked:
        notes.append(
            f"{adaptation.picked} labelled images were picked by `suggest`, and are no random "
            "sample: they adapt the run, but no score or guarantee rests on them."
        )
    if (score := adaptation.score) and score["unadapted"] > score["high"]:
        notes.append("cross-validation finds the unadapted run more accurate here: prefer it.")
    return notes
