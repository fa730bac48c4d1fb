"""Several runs as one predictor: a deep ensemble (Lakshminarayanan, Pritzel and Blundell, 2017)."""

import copy
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.safeguards import describe_calibration, warn_of_lost_safeguards
from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError, listing
from pyvil.files import fingerprint, is_manifest, read_json, write_json
from pyvil.runs.folder import RunFolder
from pyvil.runs.formats import check_version, upgrade_ensemble
from pyvil.runs.panel import is_panel
from pyvil.runs.record import NO_DIGEST
from pyvil.runs.run import Run
from pyvil.runs.run_format import MANIFEST
from pyvil.runs.storage import ENSEMBLE_MANIFEST, as_run, load, open_panel
from pyvil.runs.trained import Trained
from pyvil.training.inference import Outputs

_FORMAT_VERSION = 2


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble(Trained):
    """The mean of its runs' probabilities, each under its own temperature.

    Its mutual information is the runs' own, plus their disagreement. It scores no picture or
    patient that any of them has used, and can be checked and calibrated as a run can.
    """

    runs: tuple[Run, ...]
    #: Applied to the mean.
    own_calibration: Calibration = field(default_factory=Calibration)

    def __post_init__(self) -> None:
        if len(self.runs) < 2:
            raise PyvilError(f"an ensemble needs two runs or more, and has {len(self.runs)}")
        if other := next((run for run in self.runs if run.classes != self.classes), None):
            raise PyvilError(
                f"the runs have different classes: {listing(self.classes)}, "
                f"and {listing(other.classes)}"
            )

    @property
    def members(self) -> tuple[Run, ...]:
        """Its runs."""
        return self.runs

    @property
    def calibration(self) -> Calibration:
        """The ensemble's own temperature, and any thresholds."""
        return self.own_calibration

    def current(self) -> "Ensemble":
        """Itself; or if one of its runs has been changed, an ensemble that makes no promise."""
        runs = tuple(run.current() for run in self.runs)
        return self if runs == self.runs else Ensemble(runs)

    def infer(
        self,
        data: Data,
        cache: bool = True,
        draws: int | None = None,
        seed: int = 0,
        keep_draws: bool = False,
    ) -> Outputs:
        """The outputs' ``draws`` are the runs' probabilities, and their embeddings the first's."""
        each = [run.infer(data, cache, draws, seed) for run in self.runs]
        mean = _average([run.prediction_of(data, own) for run, own in zip(self.runs, each)])
        return each[0]._replace(
            log_probs=mean.raw_log_probs, mutual_information=mean.raw_information, draws=mean.draws
        )

    def saved_predictions(self, named: bool = True) -> Prediction:
        """Of the images that all runs scored. A domain is held out only if all held it out."""
        if not len((parts := shared_predictions(self.runs, named))[0]):
            raise PyvilError("there is no image that all the runs can score: pass some new data")
        return _average(parts).with_calibration(self.calibration)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write a folder that :func:`pyvil.ensemble` opens. Each run is a folder within it."""
        root, manifest = Path(path), Path(path, ENSEMBLE_MANIFEST)
        is_foreign = manifest.exists() and not is_manifest(manifest)
        if root.is_file() or is_foreign or (root / MANIFEST).exists():
            raise PyvilError(f"{root} holds something else. Use another folder.")
        current = self.current()
        if manifest.exists() and not overwrite:
            if _is_same(current, ensemble(root)):
                return root
            raise PyvilError(f"{root} holds another ensemble. Use another folder, or `overwrite`.")
        # New runs never land on old ones, so the folder holds one whole ensemble at any moment.
        names = [f"{index}-{_identity(run)}" for index, run in enumerate(current.runs)]
        earlier = _read_manifest(manifest) if manifest.exists() else {"runs": []}
        for run, name in zip(current.runs, names):
            replace(run).save(root / name)
        calibration = asdict(current.calibration)
        content = {"format_version": _FORMAT_VERSION, "runs": names, "calibration": calibration}
        write_json(manifest, content)
        for name in set(earlier["runs"]) - set(names):
            RunFolder(root / name).discard()
        return root

    def __repr__(self) -> str:
        methods = listing(list(dict.fromkeys(run.config["method"] for run in self.runs)))
        return f"Ensemble of {len(self.runs)} runs of {methods}: {len(self.classes)} classes"


def ensemble(runs: Iterable[Run | str | Path] | str | Path, *, device: str = "auto") -> Ensemble:
    """Join runs, or their folders, that have the same classes. One folder is a saved ensemble.

    >>> runs = [pyvil.train(data, "erm", "d", steps=20, seed=seed) for seed in range(2)]
    >>> pyvil.ensemble(runs).predict(data["d"])
    Prediction of 60 images in 3 classes
    >>> pyvil.ensemble(pyvil.ensemble(runs).save(folder / "both"))
    Ensemble of 2 runs of erm: 3 classes
    """
    if isinstance(runs, str | Path):
        if not is_manifest(manifest := Path(runs, ENSEMBLE_MANIFEST)):
            raise PyvilError(f"{runs} is not a saved ensemble: pass a list of runs")
        content = _read_manifest(manifest)
        members = tuple(load(Path(runs, name), device=device) for name in content["runs"])
        return Ensemble(members, Calibration(**content["calibration"]))
    given = [runs] if isinstance(runs, Run) else runs
    joined = Ensemble(tuple(copy.deepcopy(as_run(run, device)) for run in given))
    strictest = max(joined.runs, key=lambda run: len(describe_calibration(run.calibration)))
    warn_of_lost_safeguards(strictest.calibration, joined.calibration, "the ensemble")
    return joined


def open_trained(source: Trained | str | Path, device: str = "auto") -> Run | Ensemble:
    """A run or an ensemble, or the folder of either."""
    if isinstance(source, Ensemble):
        return source.current()
    if isinstance(source, str | Path) and is_manifest(Path(source, ENSEMBLE_MANIFEST)):
        return ensemble(source, device=device)
    return as_run(source, device)


def open_any(source: Any, device: str = "auto") -> Any:
    """The same, or a panel."""
    return open_panel(source, device) if is_panel(source) else open_trained(source, device)


def shared_predictions(runs: Sequence[Trained], named: bool) -> list[Prediction]:
    """Each one's saved predictions of the images that all scored, in one order."""
    parts = [run.saved_predictions(named and run is runs[0]) for run in runs]
    if any(part.images["digest"].str.startswith(NO_DIGEST).any() for part in parts):
        parts = [_known_by_path(run.predictions) for run in runs]
    keys = [_keys(part) for part in parts]
    shared = keys[0][np.all([keys[0].isin(each) for each in keys], axis=0)]
    return [part.select(own.get_indexer(shared)) for part, own in zip(parts, keys)]


def _read_manifest(path: Path) -> dict[str, Any]:
    content = read_json(path)
    check_version(content, _FORMAT_VERSION, path)
    content = upgrade_ensemble(content)
    if any(Path(name).name != name for name in content["runs"]):
        raise PyvilError(f"{path} is damaged: it names a run outside its folder")
    return content


def _is_same(new: Ensemble, old: Ensemble) -> bool:
    """Any calibration is the last step of each run."""
    return len(new.runs) == len(old.runs) and all(
        a.record.weights == b.record.weights and not a.record.chain.difference(b.record.chain)
        for a, b in zip(new.runs, old.runs)
    )


def _identity(run: Run) -> str:
    return fingerprint(run.record.chain.to_json(), run.predictor.learner.digest())[:8]


def _known_by_path(prediction: Prediction) -> Prediction:
    return replace(prediction, images=prediction.images.assign(digest=prediction.images["path"]))


def _keys(prediction: Prediction) -> pd.Index:
    keys = prediction.images[["domain", "label", "digest"]]
    copies = keys.groupby(list(keys)).cumcount()
    return pd.MultiIndex.from_frame(keys.assign(copy=copies))


def _average(parts: Sequence[Prediction]) -> Prediction:
    log_probs = torch.stack(
        [(part.raw_log_probs / part.calibration.temperature).log_softmax(-1) for part in parts]
    )
    mean = log_probs.logsumexp(0).log_softmax(-1)
    aleatoric = torch.stack([part.aleatoric for part in parts]).mean(0)
    information = (torch.special.entr(mean.exp()).sum(-1) - aleatoric).clamp(min=0)
    is_source = np.any([part.images["role"] == "source" for part in parts], axis=0)
    images = parts[0].images.assign(role=parts[0].images["role"].mask(is_source, "source"))
    return replace(
        parts[0],
        raw_log_probs=mean,
        raw_information=information,
        images=images,
        calibration=Calibration(),
        draws=log_probs.exp(),
    )
