"""The model card with which a run's report opens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from pyvil import plots
from pyvil.analysis.prediction import BAGS, Prediction
from pyvil.analysis.referrals import PromiseAudit
from pyvil.analysis.safeguards import describe_calibration
from pyvil.analysis.verdict import VERDICTS, Requirements, Verdict
from pyvil.data.indexing.merging import UNNAMED_SITE
from pyvil.files import file_sha256
from pyvil.new_site.check import without_labels
from pyvil.reports.page import Figure, figure, place
from pyvil.reports.story import Evidence, evidence, latest_audit
from pyvil.runs.run import Run
from pyvil.runs.run_format import MANIFEST, library_versions, read_manifest

#: Fewer labels of a class than this leave its figures rough.
_FEW = 30
_USES = {
    "source": "validation",
    "held-out": "test",
    "cross-validated": "adaptation, cross-validated",
}


def newest(scored: Prediction) -> Prediction:
    """The images of sites that the run was not trained on, if there are any."""
    is_new = scored.images["role"] != "source"
    return scored.select(is_new) if is_new.any() else scored


@dataclass(frozen=True, eq=False)
class Card:
    """What a reviewer asks of a run."""

    run: Run
    #: All that is scored, and ``None`` for a run that was adapted without labels.
    scored: Prediction | None
    wanted: Requirements
    by: Sequence[str] = ()
    intended_use: str | None = None
    #: What ``check`` says of each site whose images were given.
    checked: Mapping[str, Verdict] = field(default_factory=dict)

    @property
    def lead(self) -> str | None:
        """The class whose screening figures come first."""
        return self.wanted.point.leading_class(self.run.classes)

    def verdicts(self) -> dict[str, Verdict]:
        """For each site that tests it, the worst first; or else under ``""``, from its sources."""
        found = dict(self.checked) or {
            name: Verdict.from_labels(part, self.wanted).with_audit(PromiseAudit.of(part))
            for name, part in self._by_site().items()
            if part.role == "held-out"
        }
        found = found or {"": without_labels(self.run, self.wanted)}
        return dict(sorted(found.items(), key=lambda item: VERDICTS.index(item[1].verdict)))

    @property
    def site(self) -> str | None:
        """The one that the run was adapted to, or last calibrated at."""
        if adaptation := self.run.adaptation:
            return adaptation.site
        is_local = self.run.calibration.fitted_on == "site"
        return (self.run.record.chain.latest("site") or UNNAMED_SITE) if is_local else None

    def evidence(self) -> list[Evidence]:
        """What each step was given, and what for."""
        return list(evidence(self.run))

    def audits(self, verdicts: Mapping[str, Verdict]) -> list[str]:
        """Of this run, on the labels that test it here; or else the latest on record."""
        own = [str(verdict.audit) for verdict in verdicts.values() if verdict.audit]
        earlier = latest_audit(self.run)
        missing = "No audit has tested these promises on later images. `pyvil check` does that."
        return own or [*([earlier] if earlier else []), missing]

    def promises(self) -> list[str]:
        """Its rules for referring and flagging, and what they rest on."""
        uncalibrated = "It always gives an answer, and refers no image."
        return describe_calibration(self.run.calibration) or [uncalibrated]

    def behaviour(self) -> list[str]:
        """What the run does with an image, as it is saved."""
        run, config = self.run, self.run.config
        given = (
            "a feature vector"
            if run.predictor.takes_vectors
            else f"one image, resized whole to {config['image_size']} px square,"
        )
        lines = [f"It takes {given} and gives a probability for each of: {', '.join(run.classes)}."]
        if run.model.pooling is not None:
            how = (
                "the few that show most decide" if run.model.pooling.attends else "all count alike"
            )
            lines.append(
                f"It answers once for a bag of any number of those, in which {how}. Wherever this "
                "card counts or speaks of images, it means bags, and one image stands for each."
            )
        if run.adaptation:
            lines.append(f"It serves one site alone. {run.adaptation}")
            lines += [note[0].upper() + note[1:] for note in run.adaptation.notes]
        else:
            lines.append("It has not been adapted to any site.")
        return lines

    def data_by_site(self) -> list[dict[str, Any]]:
        """A row per site and use, with its images of each class."""
        rows, classes = [], self.run.classes
        for site, own in self.run.provenance.counts.items():
            counts = [own.get(name, 0) for name in classes]
            rows.append({"site": site, "use": "training", "counts": counts, "groups": None})
        for site, part in self._by_site().items():
            counts = part.images["label"].value_counts().reindex(classes, fill_value=0).tolist()
            groups = pd.Series(part.groups)[part.groups != ""].nunique() or None
            use = _USES.get(part.role, "test") + (
                "" if part.unit in ("images", BAGS) else ", by patient"
            )
            rows.append({"site": site, "use": use, "counts": counts, "groups": groups})
        return sorted(rows, key=lambda row: row["site"] not in self.run.sources)

    def limits(self) -> Iterator[str]:
        """What the figures do not show."""
        run, focus = self.run, self.scored and newest(self.scored)
        if (focus is None or focus.role == "source") and run.calibration.guarantee == "sample":
            yield "Only the labels that calibrated it have tested this run at its site."
        elif focus is None or focus.role == "source":
            yield "No labels of a new site have tested this run. Expect less there."
        else:
            sites = ", ".join(map(place, focus.domains))
            yield (
                f"The figures hold for images like those of {sites}, "
                "if the labelled ones are a random sample of them. Another site needs its own test."
            )
        if run.forecast and not run.adaptation:
            yield f"At another site, before adapting: {run.forecast}"
        yield (
            f"It knows {len(run.classes)} classes, and gives one of them for anything else too. "
            + (
                "Its novelty score marks only images that look unfamiliar."
                if run.predictor.reference
                else "It has no novelty score until it is adapted or calibrated."
            )
        )
        if focus is None:
            return
        counts = focus.images["label"].value_counts().reindex(run.classes, fill_value=0)
        if few := [f"'{name}' has {count}" for name, count in counts[counts < _FEW].items()]:
            yield f"Some classes have too few labels to judge them: {', '.join(few)}."
        if unknown := int((focus.labels < 0).sum()):
            yield f"{unknown} images are of classes that no source has. They count as errors."
        rate = ""
        if self.lead is not None:
            share = (focus.screening(self.lead).images["label"] == self.lead).mean()
            rate = f", which was {share:.0%} for {self.lead} here"
        yield f"PPV, NPV, AUPRC and accuracy depend on how common each class is{rate}."
        if not focus.groups.any():
            yield (
                "No patients or groups were given, so the intervals take every image as "
                "independent. They are too narrow if several images show one patient."
            )
        if not self.by:
            yield "It has not been examined by subgroup, such as scanner, age or sex."

    def identity(self) -> dict[str, str]:
        """What tells this run from any other."""
        run, weights = self.run, self.run.predictor.learner.digest()
        is_saved = run.path and (run.path / MANIFEST).is_file() and weights == run.record.weights
        facts = {"Weights": weights}
        versions = library_versions()
        if is_saved and run.path:
            facts = {f"Run hash (SHA-256 of {MANIFEST})": file_sha256(run.path / MANIFEST)} | facts
            versions = read_manifest(run.path)["versions"]
        prints = run.provenance.fingerprints.items()
        return facts | {
            "Data": ", ".join(f"{site} {digest}" for site, digest in prints) or "not recorded",
            "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        }

    def figures(self) -> Iterator[Figure]:
        """The curves of each class against the rest, where they are defined."""
        focus = self.scored and newest(self.scored)
        if focus is None or focus.images["label"].nunique() < 2:
            return
        parts = [focus[name] for name in focus.domains]
        parts = parts if self.lead is None else [part.screening(self.lead) for part in parts]
        shown = [part.images["label"] == self.lead for part in parts]
        if self.lead is not None and not any(0 < each.sum() < len(each) for each in shown):
            return
        lead = self.wanted.positive
        caption = "The dot is the threshold of the figures above."
        yield figure("ROC", caption, plots.roc, focus, **vars(self.wanted.point))
        caption = "The tick at the right is the prevalence, which guessing would reach."
        yield figure("Precision and recall", caption, plots.precision_recall, focus, positive=lead)
        caption = "On the diagonal, a probability means what it says."
        yield figure("Reliability by class", caption, plots.class_reliability, focus, positive=lead)
        caption = "It helps where it lies above acting on all and acting on none."
        yield figure("Net benefit", caption, plots.net_benefit, focus, positive=lead)

    def _by_site(self) -> dict[str, Prediction]:
        return {} if self.scored is None else {n: self.scored[n] for n in self.scored.domains}
