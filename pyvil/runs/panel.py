"""A run for each of several findings, which are used as one."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pyvil.analysis.panel_prediction import PanelPrediction
from pyvil.analysis.prediction import Prediction
from pyvil.data.indexing.index import Data
from pyvil.data.indexing.patients import group_by_patient
from pyvil.data.indexing.yes_no_labels import ANSWERS
from pyvil.data.loading import load_findings
from pyvil.errors import PyvilError, listing, warn
from pyvil.files import is_manifest, read_json, write_json
from pyvil.methods.learner import tensor_digest
from pyvil.progress import say
from pyvil.runs.formats import check_version
from pyvil.runs.run import Run
from pyvil.runs.run_format import MANIFEST
from pyvil.training.inference import count_draws, read_out

PANEL_MANIFEST, _FORMAT_VERSION = "panel.json", 1


@dataclass(frozen=True, eq=False, repr=False)
class Panel:
    """What ``train(findings=...)`` gives. Each of its runs is a whole :class:`Run` of two classes.

    So each finding has its own rate, thresholds and promises, and learns from just the images in
    which it is known.
    """

    #: The run of each finding. Once saved, it is also a folder within the panel's.
    questions: Mapping[str, Run]
    #: The folder that it was last saved to, or loaded from.
    path: Path | None = None

    @property
    def classes(self) -> list[str]:
        """The findings, in the order of the probabilities' columns."""
        return list(self.questions)

    @property
    def predictions(self) -> PanelPrediction:
        """Of the source domains' validation images and of the held-out domains."""
        return self.score()

    def read(self, source: Any) -> Any:
        """A table or labelled data, with its findings read. Anything else stays as it is."""
        if isinstance(source, list):
            return list(map(self.read, source))
        found = load_findings(source, self.classes)
        labels = found.classes if isinstance(found, Data) else []
        if isinstance(found, str | os.PathLike):
            labels = [folder.name.casefold() for folder in Path(found).glob("*/")]
        if set(labels) & set(ANSWERS):
            raise PyvilError(f"the labels do not say which of {listing(self.classes)} they answer")
        return found

    def predict(self, inputs: Any, *, draws: int | None = None, seed: int = 0) -> PanelPrediction:
        """As :meth:`Run.predict`. A backbone that the runs share sees each image once."""
        runs = [run.current() for run in self.questions.values()]
        is_indexed, inputs = isinstance(inputs, Data), self.read(inputs)
        if not share_features(runs):
            each = [run.predict(inputs, draws=draws, seed=seed) for run in runs]
            return PanelPrediction(dict(zip(self.questions, each)))
        data, skipped = runs[0].readable(runs[0].reader.read(inputs), is_indexed)
        data = data if is_indexed else group_by_patient(data, for_scoring=True, expect_one=True)
        first, found, alarm = runs[0].model.standardize, {}, None
        features = (
            runs[0].infer(data, is_indexed, 0).embedding.to(first.std) * first.std + first.mean
        )
        for name, run in zip(self.questions, runs):
            learner = run.reader.learner
            count = count_draws(learner, run.reader.settings.draws if draws is None else draws)
            outputs = read_out(learner, run.model.standardize(features), count, seed)
            prediction = run.prediction_of(run.target.read(data), outputs)
            found[name] = replace(prediction, skipped=skipped)
            reference = run.reader.reference
            if (
                reference
                and not alarm
                and (alarm := reference.alarm(outputs.embedding, prediction.answers))
            ):
                warn(alarm)
            if run.calibration.refers_everything:
                warn(f"every image is referred to a person for '{name}'")
        return PanelPrediction(found)

    def score(self, data: Any = None, domain: str | None = None, **options: Any) -> PanelPrediction:
        """As :meth:`Run.score`, for each finding that has labels there."""
        found: dict[str, Prediction] = {}
        data = self.read(data)
        for name, run in self.questions.items():
            if data is None and run.record.scored is None:
                continue
            if has_labels(run, [] if data is None else [run.target.read(data)], domain):
                found[name] = run.score(data, domain, **options)
        if not found:
            raise PyvilError("there is nothing to score: pass some images with labels of a finding")
        return PanelPrediction(found)

    def evaluate(
        self, data: Any = None, domain: str | None = None, *, by_group: bool = False, **view: Any
    ) -> dict[str, Any]:
        """Metrics by domain. ``classes`` has each finding, and ``auroc`` is their mean."""
        scored = self.score(data, domain, skip_unreadable=view.pop("skip_unreadable", False))
        return (scored.by_group() if by_group else scored).evaluate(**view)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write a folder that :func:`pyvil.load` opens."""

        def saved(name: str, out: Path | None) -> Run:
            self.questions[name].save(out or "", overwrite)
            return self.questions[name]

        object.__setattr__(self, "path", make_panel(self.classes, saved, path, overwrite).path)
        return Path(path)

    def refusal(self) -> PyvilError:
        """For what takes one run, such as an ensemble."""
        name = self.classes[0]
        where = self.questions[name].path or f"run.questions['{name}']"
        return PyvilError(
            f"this takes one finding at a time: give it that one's run, such as {where}"
        )

    def __repr__(self) -> str:
        return f"Panel of {len(self.questions)} findings: {listing(self.classes)}"


def make_panel(
    names: Sequence[str],
    make: Callable[[str, Path | None], Run],
    out: str | os.PathLike[str] | None,
    overwrite: bool,
) -> Panel:
    """``make(name, folder)`` gives each run. Until the last is there, the folder does not open."""
    root, runs = None if out is None else Path(out), {}
    folders = {
        name: name if re.fullmatch(r"\w[\w -]{0,60}", name) else f"finding.{number}"
        for number, name in enumerate(names, 1)
    }
    content = {"format_version": _FORMAT_VERSION, "runs": folders}
    is_there = root is not None and _check_folder(root, folders, overwrite)
    for name in names:
        say(f"Finding: {name}")
        with about(name):
            runs[name] = make(name, root and root / folders[name])
        if root and (overwrite or not is_there):
            write_json(root / PANEL_MANIFEST, content | {"finished": len(runs) == len(names)})
    return Panel(runs, root)


@contextmanager
def about(finding: str) -> Iterator[None]:
    """An error says which finding it concerns."""
    try:
        yield
    except PyvilError as error:
        raise PyvilError(f"for '{finding}', {error}") from error


def is_panel(source: Any) -> bool:
    """Whether this is a panel, or its folder."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Panel)
    return is_manifest(Path(source, PANEL_MANIFEST)) and not Path(source, MANIFEST).exists()


def run_folders(root: Path) -> dict[str, Path]:
    """Of each finding of a saved panel."""
    content = read_json(manifest := root / PANEL_MANIFEST)
    check_version(content, _FORMAT_VERSION, manifest)
    if not content.get("finished"):
        raise PyvilError(f"{root} is an unfinished run. Repeat its command to resume it.")
    if any(Path(name).name != name or name == ".." for name in content["runs"].values()):
        raise PyvilError(f"{manifest} is damaged: it names a run outside its folder")
    return {name: root / folder for name, folder in content["runs"].items()}


def has_labels(run: Run, site: Sequence[Any], domain: str | None) -> bool:
    """Whether these files, as the run has read them, or else its own data say anything to it."""
    files = [each for part in site for each in (part if isinstance(part, list) else [part])]
    if not files:
        return domain is None or domain in (*run.sources, *run.holdout)
    tables = [each.table[each.labelled] for each in files if isinstance(each, Data)]
    return any(len(t) and (domain is None or (t["domain"] == domain).any()) for t in tables)


def _check_folder(root: Path, folders: dict[str, str], overwrite: bool) -> bool:
    """Whether it holds a finished panel of these findings. Anything else in it is refused."""
    if is_panel(root):
        earlier = read_json(root / PANEL_MANIFEST)
        if earlier.get("runs") != folders and not overwrite:
            raise PyvilError(
                f"{root} holds other findings. Use another folder, or pass --overwrite."
            )
        return bool(earlier.get("finished"))
    if root.is_file() or {file.name for file in root.glob("[!.]*")} - set(folders.values()):
        raise PyvilError(f"{root} holds something other than findings. Use another folder.")
    return False


def share_features(runs: Iterable[Run]) -> bool:
    """Whether one pass through a backbone serves them all."""
    found = set(map(_features, runs))
    return len(found) == 1 and None not in found


def _features(run: Run) -> tuple[Any, ...] | None:
    """What makes its features, unless they are its own."""
    if (
        run.record.config.tuning.trains
        or run.reader.reading.bags
        or run.model.standardize.read is not None
    ):
        return None
    weights = tensor_digest(run.reader.learner.backbone.state_dict())
    return weights, run.reader.reading, run.reader.settings.image_size
