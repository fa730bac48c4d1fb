"""From what a site has given, now and before, to the run for that site."""

from dataclasses import asdict, dataclass, replace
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
from pyvil.data.indexing.index import ANSWERED, EXAMPLE, PICKED, REFERRED, Data
from pyvil.data.indexing.merging import UNNAMED_SITE
from pyvil.errors import PyvilError, counted, listing, warn
from pyvil.models.sites import SitePosterior
from pyvil.new_site.site_fit import SiteFit, notes_on
from pyvil.runs.anonymity import names_in
from pyvil.runs.ledger import ADAPTATION
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Record
from pyvil.runs.run import Run
from pyvil.runs.site import Site
from pyvil.runs.site_memory import SiteMemory
from pyvil.training.summarising import view_embeddings

#: Below this many images, the user is told that they were few.
_FEW = 50
_MOST_VIEWED = 200


@dataclass(frozen=True, eq=False)
class Given:
    """What one call of ``adapt`` has to learn from."""

    #: With the labels of any random sample hidden.
    site: Site
    embeddings: Tensor
    earlier: SiteMemory | None
    mix: Tensor | None
    name: str


def _unadapted(run: Run) -> Predictor:
    """What the run predicted with before it met any site, less its calibration."""
    predictor, learner = run.predictor, run.predictor.learner.at_site(None)
    assert predictor.sources is not None
    if predictor.settings.site_model:
        learner = predictor.sources.at_unseen_site(learner, bool(run.guide.gaussian().scale))
    reference = predictor.reference and predictor.reference.sources()
    forgotten: dict[str, Any] = {"calibration": Calibration(), "memory": None, "taught": ()}
    target = predictor.source_target
    return replace(predictor, learner=learner, target=target, reference=reference, **forgotten)


def _votes(unadapted: Predictor, embeddings: Tensor) -> Tensor:
    """The probabilities at an unseen site, also for a method whose own do not allow for one."""
    assert unadapted.sources is not None
    learner = unadapted.sources.at_unseen_site(unadapted.learner, is_bayesian=True)
    return replace(unadapted, learner=learner).read_out(embeddings).log_probs.exp()


def for_mix(run: Run, mix: Tensor) -> Run:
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


def for_site(run: Run, given: Given, wanted: Promises, seed: int) -> Run:
    """It is fitted anew to all that the site has given, so the order of the weeks is no matter."""
    site, unadapted = given.site, _unadapted(run)
    memory = SiteMemory.of(site.data, given.embeddings, given.earlier, run.provenance.salt)
    data, before = memory.as_data(given.name), unadapted.read_out(memory.embeddings)
    fit = _site_fit(run, unadapted, data, memory.embeddings, given.mix)
    posterior = fit.posterior(fit.belongs, fit.labels)
    predictor = fit.predictor(posterior, is_bayesian=bool(run.guide.gaussian().scale))

    validated = sample = None
    if data.labelled.any():
        validated = fit.cross_validate(predictor, seed)
        sample = validated.select(data.table["drawn"][data.labelled] == "") or None
        calibration = _labelled_calibration(fit, posterior, validated, wanted, site)
    else:
        views = _views(predictor, memory, given) if fit.priors.trusts_views else None
        memory = replace(memory, views=views)
        calibration = fit.unlabelled_calibration(predictor, posterior, memory.views)
    predictor = replace(predictor, calibration=calibration, memory=memory.bounded())

    adaptation = _findings(fit, posterior, predictor, before.log_probs, sample, given)
    notes = _notes(adaptation, int((~fit.belongs & ~data.labelled).sum())) + notes_on(posterior)
    for note in notes:
        warn(note)
    notes += warn_of_lost_safeguards(run.calibration, calibration, "the adapted run")
    record = _record(run, predictor, site, sample).finding(
        adaptation=asdict(replace(adaptation, notes=notes)),
        site=adaptation.site,
        images=len(site),
        labels=int(site.data.labelled.sum()),
    )
    return Run(predictor, record)


def _site_fit(
    run: Run, unadapted: Predictor, data: Data, embeddings: Tensor, mix: Tensor | None
) -> SiteFit:
    sources, is_known = unadapted.reference, data.codes("label", run.classes) >= 0
    # Junk must neither shape the fit nor become familiar; nor must a class that the run lacks.
    belongs = np.where(data.labelled, is_known, ~stragglers(sources, embeddings))
    base = replace(
        unadapted,
        learner=unadapted.learner.at_site(None),
        reference=meeting(sources, embeddings[belongs], data.table["group"][belongs]),
        target=run.target,
        taught=run.predictor.taught,
    )
    return SiteFit(base, data, embeddings, _votes(unadapted, embeddings), belongs, mix)


def _views(predictor: Predictor, memory: SiteMemory, given: Given) -> Tensor | None:
    """Of the memory's first images. Those that it had before were among its first then too."""
    if not predictor.settings.views or predictor.learner.backbone.tuning.rewrites:
        return None
    wanted, earlier, site = memory.images["digest"][:_MOST_VIEWED], given.earlier, given.site.data
    found = {}
    if earlier and earlier.views is not None:
        found = dict(zip(earlier.images["digest"], earlier.views))
    if len(new := site.select(np.isin(site.digests, list(set(wanted) - found.keys())))):
        found |= dict(zip(new.digests, view_embeddings(predictor.learner, new, predictor.settings)))
    return torch.stack([found[digest] for digest in wanted])


def _labelled_calibration(
    fit: SiteFit, posterior: SitePosterior, validated: Prediction, wanted: Promises, site: Site
) -> Calibration:
    """Thresholds need labels that stand for the site. A temperature needs only that they were not
    chosen by their class.
    """
    drawn, labelled = fit.data.table["drawn"].to_numpy(), fit.data.labelled
    if not (is_usable := labelled & (drawn != EXAMPLE)).any():
        refuse_promises(wanted)
        return fit.unlabelled_calibration(fit.base, posterior, None)
    usable, is_random = validated.select(is_usable[labelled]), drawn[labelled] == ""
    weights = None if is_random.all() else stands_for(fit.embeddings, is_usable)
    spread = fit.priors.temperature_spread
    tempered = Calibration(
        fit_temperature(usable.raw_log_probs, usable.labels, weights, spread), "site"
    )
    if is_random.any():
        # Labels from before a class arrived say nothing of the site as it is now.
        holds = not site.has_unchecked_patients and EXAMPLE not in drawn
        guarantee = "cross-validation" if holds else "none"
        return wanted.fit(validated.select(is_random), tempered, guarantee)
    if PICKED in drawn:
        return wanted.fit(validated.select(drawn[labelled] == PICKED), tempered, "none")
    refuse_promises(wanted)
    return tempered


def refuse_promises(wanted: Promises) -> None:
    if names := [f"`{n}`" for n, value in vars(wanted).items() if value != getattr(Promises, n)]:
        raise PyvilError(
            f"{listing(names)} would be ignored: there are no labels to calibrate on that stand "
            "for the site"
        )


def _findings(
    fit: SiteFit,
    posterior: SitePosterior,
    adapted: Predictor,
    before: Tensor,
    sample: Prediction | None,
    given: Given,
) -> Adaptation:
    data, site, classes = fit.data, given.site, adapted.classes
    before, predicted = (
        torch.from_numpy(adapted.target.decide(log_probs.exp().numpy()))
        for log_probs in (before, adapted.read_out(fit.embeddings).log_probs)
    )
    drawn = data.table["drawn"]
    shares = predicted.bincount(minlength=len(classes)) / len(data) if fit.mix is None else fit.mix
    was_right = (before == fit.labels)[data.labelled & (drawn == "").to_numpy()]
    had = [] if given.earlier is None else list(given.earlier.images["digest"])
    return Adaptation(
        site=data.domains[0],
        images=max(len(data), len(site)),
        labels=int(data.labelled.sum()),
        picked=int((drawn == PICKED).sum()),
        mix=dict(zip(classes, shares.tolist())),
        mix_given=fit.mix is not None,
        strength=posterior.strength,
        changed=(predicted != before).double().mean().item(),
        score=_score(sample, was_right) if sample else None,
        shift_variance=posterior.shift_variance,
        withheld=int((site.sampled & (site.hidden != "")).sum()),
        chosen=int(drawn.isin([REFERRED, ANSWERED, EXAMPLE]).sum()),
        remembered=int(np.isin(data.digests, had).sum()),
    )


def _record(run: Run, adapted: Predictor, site: Site, sample: Prediction | None) -> Record:
    """It is scored on the labels that were withheld, or else by its cross-validation."""
    data, withheld = site.data, _withheld_labels(run, site)
    used, scored = site.with_relatives(data.labelled), sample
    if (rows := (withheld != "") & ~used & (site.uses == "")).any():
        test = data.with_labels(withheld).select(rows)
        scored = adapted.prediction(test, adapted.infer(test), run.sources)
    record = replace(
        run.record,
        weights=adapted.learner.digest(),
        scored=None,
        left_out=None if adapted.taught else run.record.left_out,
        names=run.record.names and run.record.names | names_in(data),
    )
    return record.having_used(data.select(used), ADAPTATION).scoring(scored)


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
            f"{counted(left_out, 'image looks', 'images look')} like neither the sources nor the "
            "rest of the site. Such images are left out, and stay novel."
        )
    if adaptation.picked and not adaptation.withheld:
        notes.append(
            f"{adaptation.picked} labelled images were picked by `suggest`, and are no random "
            "sample: they adapt the run, but no score or guarantee rests on them."
        )
    if adaptation.chosen:
        notes.append(
            f"{adaptation.chosen} labels follow the run's referrals or were sought out, and are no "
            "random sample: they teach the run, but no score or guarantee rests on them."
        )
    if (score := adaptation.score) and score["unadapted"] > score["high"]:
        notes.append("cross-validation finds the unadapted run more accurate here: prefer it.")
    return notes
