"""Judging a run at a new site, from whatever the site can give."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pyvil.analysis.guarantees import check_share
from pyvil.analysis.novelty import NOVEL
from pyvil.analysis.verdict import Verdict
from pyvil.runs.ensembles import Ensemble, open_trained
from pyvil.runs.run import Run


def check(
    run: Run | Ensemble | str | Path,
    *site: Any,
    min_accuracy: float = 0.9,
    domain: str | None = None,
    labels: int | None = None,
    data: Any = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    device: str = "auto",
) -> Verdict:
    """Whether to trust the run at a site. Only a random sample of labels can make it ``ready``.

    The site is given as to :func:`pyvil.adapt`; without one, the verdict rests on the sources.
    Pictures and patients that the run has used, and picks of :func:`pyvil.suggest`, are not scored.

    >>> run = pyvil.train(data, "erm", "d", steps=20)
    >>> pyvil.check(run).accuracy["basis"], pyvil.check(run, data["d"]).accuracy["basis"]
    ('sources', 'site-labels')
    """
    check_share("min_accuracy", min_accuracy, 0.9)
    run = open_trained(run, device)
    if not site and domain is None and labels is None:
        return _without_labels(run, min_accuracy)
    found = run.open_site(
        site, domain=domain, labels=labels, data=data, seed=seed, skip_unreadable=skip_unreadable
    )
    outputs = run.infer(found.data)
    found = found.recognising_picks(outputs.embedding)
    prediction = run.prediction_of(found.data, outputs)
    if (sample := found.scorable()).any():
        verdict = Verdict.from_labels(prediction.select(sample), min_accuracy)
    else:
        verdict = _without_labels(run, min_accuracy)

    reasons, novel, first = [*verdict.reasons, *found.reasons()], None, run.members[0]
    if prediction.novelty is not None:
        novel = (prediction.novelty > NOVEL).double().mean().item()
        reasons.append(
            f"{novel:.0%} of the site's {len(found):,} images are novel, against "
            f"{1 - NOVEL:.0%} of familiar ones."
        )
    reference, predicted = first.predictor.reference, outputs.log_probs.argmax(-1)
    if reference and (finding := reference.finding(outputs.embedding, predicted)):
        reasons.append(f"As a batch, {finding}.")
    if verdict.verdict == "not-ready" and not first.adaptation:
        reasons.append("`pyvil adapt` fits the run to this site, with or without labels.")
    return replace(verdict, reasons=reasons, novel=novel, images=len(found))


def _without_labels(run: Run | Ensemble, min_accuracy: float) -> Verdict:
    if isinstance(run, Ensemble):
        return Verdict.from_sources(None, min_accuracy)
    verdict = Verdict.from_sources(run.forecast, min_accuracy)
    if not (adaptation := run.adaptation):
        return verdict
    reasons = [f"That was before the run was adapted to {adaptation.given}."]
    if score := adaptation.score:
        reasons.append(f"Cross-validation on {score['n']} of them gave {score['accuracy']:.1%}.")
    forecast, *_, advice = verdict.reasons
    return replace(verdict, verdict="unproven", reasons=[forecast, *reasons, advice])
