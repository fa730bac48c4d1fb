"""Judging a run at a new site, from whatever the site can give."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyvil.analysis.novelty import NOVEL
from pyvil.analysis.verdict import FIRST_LABELS, Requirements, Verdict
from pyvil.analysis.weak_spots import find_weak_spots
from pyvil.errors import listing
from pyvil.runs.each_finding import for_panels, judge_each
from pyvil.runs.ensembles import Ensemble, open_trained
from pyvil.runs.run import Run
from pyvil.runs.scoring import Scored, score_site


@for_panels(judge_each)
def check(
    run: Run | Ensemble | str | Path,
    *site: Any,
    min_accuracy: float | None = None,
    min_sensitivity: float | None = None,
    min_specificity: float | None = None,
    min_kappa: float | None = None,
    positive: str | None = None,
    threshold: float | None = None,
    by: str | Sequence[str] = (),
    by_group: bool = False,
    new_patients: bool = False,
    domain: str | None = None,
    labels: int | None = None,
    data: Any = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    device: str = "auto",
) -> Verdict:
    """Whether to trust the run at a site. Only a random sample of labels can make it ``ready``.

    The site is given as to :func:`pyvil.adapt`; without one, the verdict rests on the sources.
    Pictures and patients that the run has used are not scored, nor labels that follow its picks or
    its referrals. Labels of the images that it answers give the ``audit`` of its promise.

    :param min_accuracy: 0.9, unless another bar is given in its place.
    :param min_kappa: for grades, 0.6 takes the place of that accuracy.
    :param positive: the class that is screened for; by default, the one that the run flags.
    :param threshold: the probability from which an image is called that class. By default it is
        the run's flag, and without one the top class.
    :param by: columns of the table, such as a scanner, whose values get metrics of their own.
    :param by_group: score each patient once, by the mean of their images' probabilities.
    :param new_patients: your word that the run has used none of the site's patients. A run whose
        key is on another machine cannot check that, and is never ``ready`` without it.

    >>> run = pyvil.train(data, "erm", "d", steps=20)
    >>> pyvil.check(run).accuracy["basis"], pyvil.check(run, data["d"]).accuracy["basis"]
    ('sources', 'site-labels')
    """
    run = open_trained(run, device)
    wanted = Requirements(
        min_accuracy, min_sensitivity, min_specificity, positive, threshold, min_kappa
    )
    wanted = wanted.settled(run.target, run.calibration, by_group)
    if not site and domain is None and labels is None:
        return without_labels(run, wanted)
    found = run.open_site(
        site, domain=domain, labels=labels, data=data, seed=seed, skip_unreadable=skip_unreadable
    )
    return judge(run, score_site([run], found)[0], wanted, by, by_group, new_patients)


def judge(
    run: Run | Ensemble,
    scored: Scored,
    wanted: Requirements,
    by: str | Sequence[str] = (),
    by_group: bool = False,
    new_patients: bool = False,
) -> Verdict:
    """The verdict on one site, with all that it rests on."""
    if scored.is_fair.any():
        sample = scored.sample.by_group() if by_group else scored.sample
        subgroups = sample.decided_by(wanted.point).subgroup_metrics(by, **vars(wanted.point))
        order = scored.sample.content_order()
        spots = find_weak_spots(
            scored.sample.select(order), scored.embeddings[scored.is_fair][order]
        )
        verdict = Verdict.from_labels(sample, wanted)
        reasons = [*verdict.reasons, *map(str, spots)]
        verdict = replace(verdict, reasons=reasons, subgroups=subgroups, weak_spots=spots)
    else:
        verdict = without_labels(run, wanted)

    verdict = verdict.with_audit(scored.audit)
    reasons, first = [*verdict.reasons, *scored.reasons], run.members[0]
    if verdict.verdict == "ready" and scored.site.has_unchecked_patients and not new_patients:
        verdict = replace(verdict, verdict="unproven")
        reasons.append("If you know that the run has met none of them, say so with --new-patients.")
    if verdict.labels and (summarised := first.record.ledger.summarised):
        reasons.append(
            f"This holds if none of these patients is in the summaries of {listing(summarised)}."
        )
    novel, images = None, len(scored.site)
    if (novelty := scored.prediction.novelty) is not None:
        novel = (novelty > NOVEL).double().mean().item()
        reasons.append(
            f"{novel:.0%} of the site's {images:,} images are novel, against "
            f"{1 - NOVEL:.0%} of familiar ones."
        )
    reference, predicted = first.predictor.reference, scored.prediction.answers
    if reference and (finding := reference.finding(scored.embeddings, predicted)):
        reasons.append(f"As a batch, {finding}.")
    if verdict.verdict == "not-ready" and not first.adaptation:
        reasons.append("`pyvil adapt` fits the run to this site, with or without labels.")
    return replace(verdict, reasons=reasons, novel=novel, images=images)


def without_labels(run: Run | Ensemble, wanted: Requirements) -> Verdict:
    """What the sources, and any cross-validation at the site, allow one to say."""
    if isinstance(run, Ensemble):
        return Verdict.from_sources(None, wanted)
    verdict = Verdict.from_sources(run.forecast, wanted)
    forecast, *findings, advice = verdict.reasons
    if adaptation := run.adaptation:
        findings = [f"That was before the run was adapted to {adaptation.given}."]
        if score := adaptation.score:
            findings.append(f"Cross-validation on {score['n']} gave {score['accuracy']:.1%}.")
        verdict = replace(verdict, verdict="unproven", more_labels=FIRST_LABELS)
    if not (measured := _measured_by_calibration(run)):
        return replace(verdict, reasons=[forecast, *findings, advice])
    advice = (
        "Those labels set its thresholds, and cannot test them. It gives the same classes as the "
        f"run that it was calibrated from. To audit it, label about {FIRST_LABELS} more at random."
    )
    reasons = [measured, advice] if adaptation else [measured, forecast, *findings, advice]
    return replace(verdict, reasons=reasons)


def _measured_by_calibration(run: Run) -> str | None:
    """Calibrating changes no answer, so its random labels of a site were a fair test too."""
    c = run.calibration
    is_last = run.record.chain.steps[-1].kind == "calibrate"
    if not is_last or c.fitted_on != "site" or not c.accuracy_interval:
        return None
    low, high = c.accuracy_interval
    return (
        f"On the site's {c.images:,} labels that calibrated it, it was "
        f"{c.accuracy:.1%} accurate (95% interval {low:.1%} to {high:.1%})."
    )
