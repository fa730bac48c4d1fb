"""A run's lineage in words: what each step was given, and what that was used for."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pyvil.analysis.findings import Adaptation
from pyvil.analysis.referrals import PromiseAudit
from pyvil.errors import listing
from pyvil.runs.chain import Step
from pyvil.runs.run import Run

_FITS = {
    "train": "Training, with some held back to validate",
    "refine": "Training further",
    "combine": "Fitting the model of sites to their summaries",
    "import": "Training outside pyvil",
}


class Evidence(NamedTuple):
    """One thing that a step was given."""

    number: int
    step: str
    site: str
    given: str
    use: str


def evidence(run: Run) -> Iterator[Evidence]:
    """In the order of the steps."""
    steps, site = run.record.chain.steps, "the site"
    for number, step in enumerate(steps, 1):
        later = steps[number:]
        if step.kind in _FITS:
            images = f"{step.found['images']:,} images" if step.found.get("images") else "images"
            yield Evidence(number, step.kind, listing(run.sources, 12), images, _FITS[step.kind])
            continue
        if step.found.get("site", "site") != "site":
            site = step.found["site"]
        is_void = any(each.config or each.settings.get("afresh") for each in later)
        for given, use in _uses(run, step, bool(later)):
            place = "the sources" if step.settings.get("on", "site") != "site" else site
            yield Evidence(number, step.kind, place, given, f"{use}{'; since discarded' * is_void}")


def latest_audit(run: Run) -> str | None:
    """Each was of the run as it was before the step that recorded it."""
    for number, step in reversed(list(enumerate(run.record.chain.steps, 1))):
        if audit := step.found.get("audit"):
            when = f"before step {number}, {step.kind}"
            return f"This is of the run as it was {when}. {PromiseAudit(**audit)}"
    return None


def _uses(run: Run, step: Step, has_later: bool) -> Iterator[tuple[str, str]]:
    if step.kind == "change":
        yield "New weights", "Replacing the run's own"
    elif step.kind == "adapt":
        yield from _adapting(step)
    elif step.kind == "calibrate":
        # Before format 4, a run kept only its last calibration.
        found = step.found.get("calibration") or ({} if has_later else vars(run.calibration))
        yield _calibrating(found, has_later)


def _adapting(step: Step) -> Iterator[tuple[str, str]]:
    if not (found := step.found.get("adaptation")):
        yield "Images", "Adapting"
        return
    adaptation = Adaptation(**found)
    images, labels = (step.found.get(name, found[name]) for name in ("images", "labels"))
    if images:
        use = "Adapting" + (", with what it had before" if adaptation.remembered else "")
        if taught := step.settings.get("new_classes"):
            use += f"; teaching {listing(taught)}"
        if score := adaptation.score:
            use += f". Cross-validated on {score['n']:,} random labels: {score['accuracy']:.1%}"
        yield f"{images:,} images, {labels:,} of them labelled", use
    if step.settings.get("class_mix"):
        yield "A class mix", "Adapting"
    if adaptation.withheld:
        yield f"{adaptation.withheld:,} random labels", "Withheld, to test it"


def _calibrating(found: dict[str, Any], is_replaced: bool) -> tuple[str, str]:
    use = "Setting the thresholds" + (", since replaced" if is_replaced else "")
    if not found.get("accuracy_interval"):
        return "Labels", use
    measured = "Accuracy {:.1%} (95% interval {:.1%} to {:.1%})".format(
        found["accuracy"], *found["accuracy_interval"]
    )
    return f"{found['images']:,} labels", f"{use}. {measured}"
