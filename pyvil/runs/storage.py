"""The format of a run folder: JSON and safetensors, and never a pickle. See docs/runs.md."""

import copy
import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import torch as safetensors
from torch import Tensor, nn

import pyvil
from pyvil.analysis.calibration import Calibration
from pyvil.analysis.novelty import Reference
from pyvil.analysis.prediction import COLUMNS, Prediction
from pyvil.errors import PyvilError
from pyvil.files import file_sha256, read_json
from pyvil.guides import MeanFieldGuide, PointGuide
from pyvil.methods.learner import Learner
from pyvil.models import NormalPrior, ScaleMixturePrior, make_bayesian
from pyvil.models.bayesian import weight_sites
from pyvil.models.hub import rebuild_backbone
from pyvil.models.layers import Dense
from pyvil.runs.provenance import Provenance
from pyvil.runs.run import Run
from pyvil.training.chains import new_network, set_precision
from pyvil.training.isolation import isolated, pick_device

FORMAT_VERSION = 1
MANIFEST = "run.json"

_PRIORS = {"normal": NormalPrior, "scale-mixture": ScaleMixturePrior}
_LIBRARIES = ("torch", "pyro-ppl", "torchvision", "timm", "transformers", "numpy", "pillow")


def serialize(run: Run) -> Iterator[tuple[str, bytes]]:
    """Each file of the run but its manifest."""
    state = run.model.state_dict()
    in_backbone = {name: state.pop(name) for name in list(state) if name.startswith("backbone.")}
    yield "backbone.safetensors", _pack(in_backbone)
    yield "head.safetensors", _pack(state)
    yield "guide.safetensors", _pack(run.guide.state_dict())
    for index, guide in enumerate(run.domain_guides.values()):
        yield f"domain_guide_{index}.safetensors", _pack(guide.state_dict())
    yield "history.csv", run.history.to_csv(index=False).encode()
    yield "fitted.json", json.dumps(sorted(run.provenance.fitted)).encode()
    if run._reference:
        yield "reference.safetensors", _pack(vars(run._reference))
    for name, each in [("predictions", run._scored), ("left_out", run._left_out)]:
        if each is not None:
            yield f"{name}.json", json.dumps(each.images.to_dict("list")).encode()
            tensors = {"log_probs": each.raw_log_probs, "mutual_information": each.raw_information}
            yield f"{name}.safetensors", _pack(tensors)


def describe(run: Run, checksums: Mapping[str, str]) -> dict[str, Any]:
    """The manifest."""
    learner, kinds = run._learner, {kind: name for name, kind in _PRIORS.items()}
    own_classifier = not any(isinstance(layer, Dense) for layer in run.model.classifier.modules())
    return {
        "format_version": FORMAT_VERSION,
        "classes": run.classes,
        "preprocessing": preprocessing(run),
        "config": run.config,
        "calibration": asdict(run.calibration),
        "data": {name: value for name, value in vars(run.provenance).items() if name != "fitted"},
        "network": {
            "backbone": learner.backbone.spec,
            "finetune": learner.backbone.finetune,
            "width": len(run.model.standardize.mean),
            "own_classifier": own_classifier,
            "kl_weight": learner.kl_weight,
            "priors": {
                name: {"kind": kinds[type(site.prior)]} | asdict(site.prior)
                for name, (_, site) in weight_sites(run.model).items()
            },
            "domain_guides": list(run.domain_guides),
        },
        "versions": {"pyvil": pyvil.__version__} | {n: metadata.version(n) for n in _LIBRARIES},
        "request": run._request,
        "files": dict(checksums),
    }


def preprocessing(run: Run) -> dict[str, Any] | None:
    spec = run._learner.backbone.spec
    if spec["kind"] == "none":
        return None
    return {
        "image_size": run.config["image_size"],
        "decode": "apply the EXIF orientation, convert to sRGB, lay transparency on white",
        "resize": "the whole image to a square, with Pillow's bicubic filter; no crop",
        "mean": spec["mean"],
        "std": spec["std"],
    }


def load(
    path: str | Path,
    *,
    device: str = "auto",
    backbone: nn.Module | None = None,
    classifier: nn.Module | None = None,
) -> Run:
    """Open a run folder. It needs no network, data or cache.

    A run stores no code. If it was built on modules of your own, pass fresh instances of them as
    ``backbone`` and ``classifier``; the saved weights are loaded into copies.
    """
    folder = Path(path)
    manifest = read_manifest(folder)
    try:
        for name in manifest["files"]:
            _checked(folder, manifest, name)
        with isolated():
            learner = _load_learner(folder, manifest, backbone, classifier)
        set_precision(learner.to(pick_device(device)), manifest["config"]["precision"], False)
        history = (folder / "history.csv").read_text().strip()
        has_reference = "reference.safetensors" in manifest["files"]
        return Run(
            learner,
            manifest["config"],
            manifest["classes"],
            Provenance(**manifest["data"], fitted=frozenset(read_json(folder / "fitted.json"))),
            Calibration(**manifest["calibration"]),
            pd.read_csv(io.StringIO(history)) if history else pd.DataFrame(),
            folder,
            load_predictions(folder),
            load_predictions(folder, "left_out"),
            Reference(**_unpack(folder / "reference.safetensors")) if has_reference else None,
            manifest["request"],
        )
    except (KeyError, TypeError) as error:
        raise PyvilError(f"{folder / MANIFEST} is damaged: {error!r}") from error


def as_run(run: Run | str | Path, device: str = "auto") -> Run:
    return run if isinstance(run, Run) else load(run, device=device)


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        if any(folder.glob(".work/*")):
            raise PyvilError(f"{folder} is an unfinished run. Repeat its command to resume it.")
        state = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise PyvilError(f"{folder} is not a run folder: it {state}")
    manifest = read_json(folder / MANIFEST)
    check_version(manifest, FORMAT_VERSION, folder / MANIFEST)
    if missing := {"classes", "config", "calibration", "data", "request", "files"} - set(manifest):
        raise PyvilError(f"{folder / MANIFEST} is damaged: it has no '{min(missing)}'")
    return manifest


def check_version(manifest: Any, newest: int, path: Path) -> None:
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if not isinstance(version, int):
        raise PyvilError(f"{path} is damaged: it has no format version")
    if version > newest:
        raise PyvilError(
            f"{path} has format version {version}, which is newer than this pyvil reads "
            f"({newest}). Upgrade pyvil."
        )


def load_predictions(folder: Path, name: str = "predictions") -> Prediction | None:
    """Saved predictions, without loading the model."""
    manifest = read_manifest(folder)
    if f"{name}.json" not in manifest["files"]:
        return None
    tensors = _unpack(_checked(folder, manifest, f"{name}.safetensors"))
    images = read_json(_checked(folder, manifest, f"{name}.json"))
    return Prediction(
        tensors["log_probs"],
        tensors["mutual_information"],
        manifest["classes"],
        pd.DataFrame(images, columns=COLUMNS, dtype=object),
        Calibration(**manifest["calibration"]),
    )


def _load_learner(
    folder: Path, manifest: dict[str, Any], body: nn.Module | None, classifier: nn.Module | None
) -> Learner:
    network = manifest["network"]
    try:
        backbone = rebuild_backbone(network["backbone"], body)
    except ValueError as error:
        raise PyvilError(str(error)) from error
    backbone.set_finetune(network["finetune"])
    model = new_network(backbone, network["width"], len(manifest["classes"]), manifest["config"])
    if network["own_classifier"]:
        if classifier is None:
            raise PyvilError("the classifier is a module of your own: pass classifier=YourModule()")
        model.classifier = copy.deepcopy(classifier)
    try:
        for site, prior in network["priors"].items():
            arguments = {name: value for name, value in prior.items() if name != "kind"}
            make_bayesian(model, _PRIORS[prior["kind"]](**arguments), [site])
        weights = _unpack(folder / "backbone.safetensors") | _unpack(folder / "head.safetensors")
        model.load_state_dict(weights)
    except (AttributeError, RuntimeError) as error:
        raise PyvilError(f"the weights in {folder} do not fit the network: {error}") from error
    domain_guides = {
        domain: _load_guide(folder / f"domain_guide_{index}.safetensors", f"guide{index}")
        for index, domain in enumerate(network["domain_guides"])
    }
    guide = _load_guide(folder / "guide.safetensors", "guide")
    assert isinstance(guide, MeanFieldGuide)
    return Learner(model.eval(), guide, domain_guides, network["kl_weight"])


def _load_guide(path: Path, name: str) -> MeanFieldGuide | PointGuide:
    state = _unpack(path)
    locs = {key[: -len(".loc")]: state[key] for key in sorted(state) if key.endswith(".loc")}
    if locs and len(locs) == len(state):
        return PointGuide(locs, name)
    guide = MeanFieldGuide({site: (loc, torch.ones_like(loc)) for site, loc in locs.items()}, name)
    guide.load_state_dict(state)
    return guide


def _checked(folder: Path, manifest: dict[str, Any], name: str) -> Path:
    path = folder / name
    if not path.is_file() or file_sha256(path) != manifest["files"][name]:
        fault = "is not as it was saved" if path.is_file() else "is missing"
        raise PyvilError(f"the run {folder} is damaged: {name} {fault}. Restore it from a copy.")
    return path


def _pack(tensors: Mapping[str, Tensor]) -> bytes:
    # Copied, since safetensors refuses tensors that share memory.
    copies = {
        n: t.detach().cpu().clone(memory_format=torch.contiguous_format) for n, t in tensors.items()
    }
    return safetensors.save(copies)


def _unpack(path: Path) -> dict[str, Tensor]:
    return safetensors.load(path.read_bytes())
