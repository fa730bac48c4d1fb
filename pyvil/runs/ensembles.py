"""Several runs as one predictor: a deep ensemble (Lakshminarayanan, Pritzel and Blundell, 2017)."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.prediction import Prediction
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, listing
from pyvil.files import is_manifest, read_json, write_json
from pyvil.runs.folder import RunFolder
from pyvil.runs.migrations import check_version
from pyvil.runs.run import Run
from pyvil.runs.storage import as_run

_MANIFEST, _FORMAT_VERSION = "ensemble.json", 1


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """The mean of its runs' probabilities, each under its own temperature.

    Its mutual information is the runs' own, plus their disagreement.
    """

    runs: tuple[Run, ...]

    def __post_init__(self) -> None:
        if len(self.runs) < 2:
            raise PyvilError(f"an ensemble needs two runs or more, and has {len(self.runs)}")
        if other := next((run for run in self.runs if run.classes != self.classes), None):
            raise PyvilError(
                f"the runs have different classes: {listing(self.classes)}, "
                f"and {listing(other.classes)}"
            )

    @property
    def classes(self) -> list[str]:
        """In the order of the probabilities' columns."""
        return self.runs[0].classes

    def predict(self, inputs: Any, *, draws: int | None = None, seed: int = 0) -> Prediction:
        """As :meth:`Run.predict`. The result's ``draws`` are the runs' probabilities."""
        return _average([run.predict(inputs, draws=draws, seed=seed) for run in self.runs])

    def score(self, data: Any = None, domain: str | None = None) -> Prediction:
        """The predictions that all runs saved, or of labelled data that none was fitted to."""
        data = None if data is None else load_data(data)
        parts = [run.score(data, domain) for run in self.runs]
        keys = [_keys(part) for part in parts]
        shared = keys[0][np.all([keys[0].isin(each) for each in keys], axis=0)]
        if not len(shared):
            raise PyvilError("there is no image that all the runs can score: pass some new data")
        return _average([part.select(own.get_indexer(shared)) for part, own in zip(parts, keys)])

    def evaluate(self, data: Any = None, domain: str | None = None) -> dict[str, Any]:
        """Metrics by domain. A domain is held out only if every run held it out."""
        return self.score(data, domain).evaluate()

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write a folder that :func:`pyvil.ensemble` opens. Each run is a folder within it."""
        root, manifest = Path(path), Path(path, _MANIFEST)
        folders = [RunFolder(root / str(index), overwrite) for index in range(len(self.runs))]
        if root.is_file() or (manifest.exists() and not is_manifest(manifest)):
            raise PyvilError(f"{root} holds something of yours. Use another folder.")
        content = {"format_version": _FORMAT_VERSION, "runs": len(self.runs)}
        if manifest.exists() and read_json(manifest) != content and not overwrite:
            raise PyvilError(f"{root} holds another ensemble. Use another folder, or overwrite.")
        for run, folder in zip(self.runs, folders):  # Any refusal comes before any change.
            folder.is_finished(run.record.request)
        for run, folder in zip(self.runs, folders):
            replace(run).save(folder.path, overwrite)
        write_json(manifest, content)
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
        if not is_manifest(manifest := Path(runs, _MANIFEST)):
            raise PyvilError(f"{runs} is not a saved ensemble: pass a list of runs")
        check_version(content := read_json(manifest), _FORMAT_VERSION, manifest)
        runs = [Path(runs, str(index)) for index in range(content.get("runs", 0))]
    return Ensemble(
        tuple(as_run(run, device) for run in ([runs] if isinstance(runs, Run) else runs))
    )


def _keys(prediction: Prediction) -> pd.Index:
    """Names alone do not tell arrays apart. Runs of the first release saved no digests."""
    images = prediction.images
    keys = images[["domain", "label", "digest" if "digest" in images else "path"]]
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
