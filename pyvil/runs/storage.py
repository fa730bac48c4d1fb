"""Opening stored runs, and storing one that was made from another."""

import copy
import os
from pathlib import Path
from typing import Any

from torch import nn

from pyvil.errors import PyvilError
from pyvil.files import is_manifest
from pyvil.progress import say
from pyvil.runs.folder import RunFolder
from pyvil.runs.panel import Panel, is_panel, run_folders
from pyvil.runs.run import Run
from pyvil.runs.run_format import deserialize
from pyvil.runs.trained import Trained

ENSEMBLE_MANIFEST = "ensemble.json"


def load(
    path: str | Path,
    *,
    device: str = "auto",
    backbone: nn.Module | None = None,
    classifier: nn.Module | None = None,
) -> Any:
    """Open a run folder, as a :class:`Run` or a :class:`Panel`. It needs no network, data or cache.

    A run stores no code. If it was built on modules of your own, pass fresh instances of them as
    ``backbone`` and ``classifier``; the saved weights are loaded into copies.

    Nothing is unpickled. The folder holds:

    - ``run.json``: the format's version, classes, preprocessing, lineage, calibration,
      architecture, priors, library versions, where the data lay, and each file's SHA-256;
    - ``backbone`` and ``head``, as safetensors: point weights and buffers;
    - ``guide`` and ``domain_guide_<i>``: each sample site's ``loc``, its ``rho``, whose softplus
      is the scale, and a low-rank guide's ``factor``;
    - ``priors``, ``own_priors`` and ``helpers``, if a prior or a method has parameters;
    - ``predictions`` and ``left_out``: the outputs for validation and held-out images, and for
      sources that were left out in turn, before the temperature;
    - ``reference``, the features behind novelty, and ``sites``, the summary of the sources;
    - ``ledger.json``: digests of the pictures that each step used, and its patients' pseudonyms;
    - ``history.csv``: each step's loss terms and validation scores.

    Checkpoints lie in ``.work``, and are replaced every 3 seconds, or less often if that would take
    over 2% of the time.

    >>> pyvil.load(pyvil.train(data, "erm", steps=20).save(folder / "run"))
    Run of erm on feature vectors: 3 classes, 4 source domains
    """
    if is_panel(path):
        own = {"device": device, "backbone": backbone, "classifier": classifier}
        runs = {name: load(folder, **own) for name, folder in run_folders(Path(path)).items()}  # type: ignore[arg-type]
        return Panel(runs, Path(path))
    if is_manifest(Path(path, ENSEMBLE_MANIFEST)):
        raise PyvilError(
            f"{path} is an ensemble. It predicts, and can be evaluated, checked, calibrated and "
            "served; for anything else, use the runs in its folder."
        )
    return Run(*deserialize(Path(path), device, backbone, classifier), Path(path))


def open_panel(source: Panel | str | Path, device: str = "auto") -> Panel:
    return source if isinstance(source, Panel) else load(source, device=device)


def as_run(run: Any, device: str = "auto") -> Run:
    if is_panel(run):
        raise open_panel(run, device).refusal()
    if isinstance(run, Trained) and not isinstance(run, Run):
        raise PyvilError("this takes one run: apply it to each of the ensemble's, then join them")
    return run.current() if isinstance(run, Run) else load(run, device=device)


def as_runs(run: Any, device: str = "auto") -> dict[str, Run]:
    """A panel's by their findings, or one run under no name."""
    questions = open_panel(run, device).questions if is_panel(run) else {"": run}
    return {name: as_run(each, device) for name, each in questions.items()}


def folder_for(out: str | os.PathLike[str], overwrite: bool, *parents: Run) -> RunFolder:
    if any(run.path and Path(out).resolve() == run.path.resolve() for run in parents):
        raise PyvilError("the new run needs a folder other than that of the run it starts from")
    return RunFolder(Path(out), overwrite)


def store(run: Run, folder: RunFolder | None) -> Run:
    """A new run as its own, sharing nothing that could be changed; saved, if there is a folder."""
    if found := already_made(run, folder):
        return found
    run = copy.deepcopy(run)
    if folder:
        run.save(folder.path, folder.overwrite)
    return run


def already_made(asked: Run, folder: RunFolder | None) -> Run | None:
    """The folder's run, if it was made by the same steps."""
    if not folder or not folder.is_finished(asked.record.chain):
        return None
    say(f"{folder.path} is already finished")
    return reopen_like(asked, folder.path)


def reopen_like(run: Run, path: Path) -> Run:
    """Load a run made from ``run``, lending it any modules of the user's own."""
    learner = copy.deepcopy(run.predictor.learner.at_site(None))
    learner.collapse(list(learner.guide.sites))
    device, model = str(learner.device), learner.model
    return load(path, device=device, backbone=learner.backbone.body, classifier=model.classifier)
