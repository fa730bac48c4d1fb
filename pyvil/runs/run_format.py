"""The format of a run folder: JSON and safetensors, and never a pickle. See docs/runs.md."""

import copy
import io
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import torch as safetensors
from torch import Tensor, nn

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.findings import Findings
from pyvil.analysis.novelty import Reference
from pyvil.analysis.prediction import Prediction
from pyvil.data.fitted_reading import Reading
from pyvil.errors import PyvilError
from pyvil.files import file_sha256, read_json
from pyvil.guides import Gaussian, GaussianGuide
from pyvil.guides.mean_field import guide_for
from pyvil.methods.learner import Learner
from pyvil.models import NormalPrior, ScaleMixturePrior, make_bayesian
from pyvil.models.backbones.hub import rebuild_backbone
from pyvil.models.bayesian import weight_sites
from pyvil.models.layers import Dense, SiteEffect, Whiten
from pyvil.models.priors import FamilyPrior
from pyvil.runs.ledger import Ledger
from pyvil.runs.migrations import (
    check_version,
    manifest_from_v1,
    manifest_from_v2,
    record_from_v2,
    tensors_from_v2,
)
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Provenance, Record, Request
from pyvil.runs.sources import Sources
from pyvil.training.isolation import isolated, pick_device
from pyvil.training.networks import new_network, set_precision
from pyvil.version import __version__

FORMAT_VERSION = 3
MANIFEST = "run.json"
#: Where a new run is written before it replaces an old one.
STAGED = ".work/.staged"
_TENSORS = (
    "backbone head guide domain_guide_[0-9]* priors helpers reference sites site_effect "
    "predictions left_out"
)
#: Globs for the files of a run of any format. The manifest goes first, when they are deleted.
RUN_FILES = (
    *(
        f"{name}.json"
        for name in ("run", "ledger", "fitted", "findings", "predictions", "left_out")
    ),
    *(f"{name}.safetensors" for name in _TENSORS.split()),
    "history.csv",
)

_PRIORS: dict[str, Any] = {"normal": NormalPrior, "scale-mixture": ScaleMixturePrior}
_LIBRARIES = ("torch", "pyro-ppl", "torchvision", "timm", "transformers", "numpy", "pillow")


def serialize(predictor: Predictor, record: Record) -> Iterator[tuple[str, bytes]]:
    """Each file of the run but its manifest."""
    learner = predictor.learner
    backbone, state = learner.backbone, learner.model.state_dict()
    in_backbone = {f"backbone.{name}": x for name, x in backbone.stored_weights().items()}
    state = {name: x for name, x in state.items() if not name.startswith("backbone.")}
    yield "backbone.safetensors", _pack(in_backbone)
    yield "head.safetensors", _pack(state)
    yield "guide.safetensors", _pack(_renamed(learner.guide.state_dict(), backbone.stored_name))
    for index, guide in enumerate(learner.domain_guides.values()):
        weights = _renamed(guide.state_dict(), backbone.stored_name)
        yield f"domain_guide_{index}.safetensors", _pack(weights)
    yield "history.csv", record.history.to_csv(index=False).encode()
    yield "ledger.json", json.dumps(vars(record.ledger), sort_keys=True).encode()
    yield "findings.json", json.dumps(asdict(record.findings)).encode()
    priors = {
        f"{backbone.stored_name(name)}/{parameter}": value
        for name, (_, site) in weight_sites(learner.model).items()
        for parameter, value in getattr(site.prior, "parameters", {}).items()
    }
    reference = vars(predictor.reference) if predictor.reference else {}
    for name, tensors in {
        "priors": priors,
        "helpers": learner.helpers,
        "sites": predictor.sources.to_tensors() if predictor.sources else {},
        "reference": {name: value for name, value in reference.items() if value is not None},
    }.items():
        if tensors:
            yield f"{name}.safetensors", _pack(tensors)
    for name, each in [("predictions", record.scored), ("left_out", record.left_out)]:
        if each is not None:
            yield f"{name}.json", json.dumps(each.images.to_dict("list")).encode()
            tensors = {"log_probs": each.raw_log_probs, "mutual_information": each.raw_information}
            tensors |= {} if each.novelty is None else {"novelty": each.novelty}
            yield f"{name}.safetensors", _pack(tensors)


def describe(predictor: Predictor, record: Record, checksums: Mapping[str, str]) -> dict[str, Any]:
    """The manifest."""
    learner, kinds = predictor.learner, {kind: name for name, kind in _PRIORS.items()}
    priors: dict[str, Any] = {n: site.prior for n, (_, site) in weight_sites(learner.model).items()}
    classifier = learner.model.classifier
    return {
        "format_version": FORMAT_VERSION,
        "classes": predictor.classes,
        "preprocessing": preprocessing(predictor),
        "config": record.request.config.to_dict(),
        "calibration": asdict(predictor.calibration),
        "data": vars(record.provenance),
        "network": {
            "backbone": learner.backbone.spec,
            "finetune": learner.backbone.finetune,
            "width": len(learner.model.standardize.mean),
            "own_classifier": not any(isinstance(layer, Dense) for layer in classifier.modules()),
            "site_effect": learner.model.site_effect is not None,
            "whiten": learner.model.whiten is not None,
            "kl_weight": learner.kl_weight,
            "priors": {
                name: {"kind": kinds[type(p)]} | asdict(p)
                if type(p) in kinds
                else {"kind": p.family}
                for name, p in _renamed(priors, learner.backbone.stored_name).items()
            },
            "domain_guides": list(learner.domain_guides),
        },
        "sites": predictor.sources and predictor.sources.to_json(),
        "versions": library_versions(),
        "request": record.request.to_json(),
        "files": dict(checksums),
    }


def library_versions() -> dict[str, str]:
    return {"pyvil": __version__} | {name: metadata.version(name) for name in _LIBRARIES}


def preprocessing(predictor: Predictor) -> dict[str, Any] | None:
    spec = predictor.learner.backbone.spec
    if predictor.takes_vectors:
        return {"reading": predictor.reading.to_dict()} if predictor.reading.columns else None
    return {
        "image_size": predictor.settings.image_size,
        "decode": "apply the EXIF orientation, convert to sRGB, lay transparency on white",
        "reading": predictor.reading.to_dict(),
        "resize": "the whole image to a square, with Pillow's bicubic filter; no crop",
        "mean": spec["mean"],
        "std": spec["std"],
    }


def deserialize(
    folder: Path, device: str, backbone: nn.Module | None, classifier: nn.Module | None
) -> tuple[Predictor, Record]:
    manifest = read_manifest(folder)
    paths = {name: verified(folder, manifest, name) for name in manifest["files"]}
    tensors = {
        name.removesuffix(".safetensors"): _unpack(path)
        for name, path in paths.items()
        if name.endswith(".safetensors")
    }
    request, is_current = Request.from_json(manifest["request"]), "ledger.json" in paths
    settings = request.config.settings
    try:
        with isolated():
            tensors = tensors if is_current else tensors_from_v2(tensors)
            learner = _learner(manifest, tensors, backbone, classifier)
        reference = Reference(**tensors["reference"]) if "reference" in tensors else None
        reading = Reading.from_dict((manifest["preprocessing"] or {}).get("reading"))
        sources = (
            Sources.from_stored(manifest["sites"], tensors["sites"]) if "sites" in tensors else None
        )
        history = paths["history.csv"].read_bytes().strip()
        record = Record(
            request,
            learner.digest(),
            Provenance(**manifest["data"]),
            history=pd.read_csv(io.BytesIO(history)) if history else pd.DataFrame(),
            scored=load_predictions(folder),
            left_out=load_predictions(folder, "left_out"),
        )
        findings = read_json(paths["findings.json"]) if "findings.json" in paths else {}
        if is_current:
            ledger = Ledger(**read_json(paths["ledger.json"]))
            record = replace(record, ledger=ledger, findings=Findings.from_json(findings))
        else:
            record = record_from_v2(record, findings, read_json(paths["fitted.json"]))
    except (KeyError, TypeError) as error:
        raise PyvilError(f"{folder / MANIFEST} is damaged: {error!r}") from error
    except (AttributeError, RuntimeError) as error:
        raise PyvilError(f"the weights in {folder} do not fit the network: {error}") from error
    set_precision(learner.to(pick_device(device)), settings.precision)
    calibration = Calibration(**manifest["calibration"])
    return Predictor(
        learner, manifest["classes"], settings, calibration, reference, reading, sources
    ), record


def read_manifest(folder: Path) -> dict[str, Any]:
    """In today's format, with the values that no checksum covers checked."""
    path = locate(folder, MANIFEST)
    if not path.is_file():
        if any(folder.glob(".work/*")):
            raise PyvilError(f"{folder} is an unfinished run. Repeat its command to resume it.")
        state = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise PyvilError(f"{folder} is not a run folder: it {state}")
    manifest = read_json(path)
    version = check_version(manifest, FORMAT_VERSION, path)
    try:
        manifest = manifest_from_v1(manifest) if version == 1 else manifest
        manifest = manifest_from_v2(manifest) if version <= 2 else manifest
        calibration = Calibration(**manifest["calibration"])
        Reading.from_dict((manifest["preprocessing"] or {}).get("reading"))
        settings = Request.from_json(manifest["request"]).config.settings
        classes, spec = manifest["classes"], manifest["network"]["backbone"]
        checks = {
            "classes": len(set(classes)) == len(classes) and all(type(c) is str for c in classes),
            "calibration": calibration.positive in (None, *classes)
            and len(calibration.class_thresholds or classes) == len(classes),
            "normalisation": min(spec["std"]) > 0 and all(abs(m) < 1e6 for m in spec["mean"]),
            "config": manifest["config"]["image_size"] == settings.image_size,
            "files": all(Path(name).name == name for name in manifest["files"].keys()),  # noqa: SIM118
            "data": "fingerprints" in manifest["data"],
        }
        if faults := [name for name, holds in checks.items() if not holds]:
            raise ValueError(f"its {faults[0]} cannot be right")
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise PyvilError(f"{path} is damaged: {reason}. Restore it from a copy.") from error
    return manifest


def load_predictions(folder: Path, name: str = "predictions") -> Prediction | None:
    """Saved predictions, without loading the model."""
    manifest = read_manifest(folder)
    if f"{name}.json" not in manifest["files"]:
        return None
    tensors = _unpack(verified(folder, manifest, f"{name}.safetensors"))
    images = pd.DataFrame(read_json(verified(folder, manifest, f"{name}.json")), dtype=object)
    columns = tensors["log_probs"], tensors["mutual_information"]
    classes, calibration = manifest["classes"], Calibration(**manifest["calibration"])
    return Prediction(*columns, classes, images, calibration, novelty=tensors.get("novelty"))


def locate(folder: Path, name: str) -> Path:
    """Once a staged run has its manifest it is the folder's run, even while being moved in."""
    staged = folder / STAGED
    return (
        staged / name
        if (staged / MANIFEST).exists() and (staged / name).exists()
        else folder / name
    )


def verified(folder: Path, manifest: dict[str, Any], name: str) -> Path:
    path = locate(folder, name)
    if not path.is_file() or file_sha256(path) != manifest["files"].get(name):
        fault = "is not as it was saved" if path.is_file() else "is missing"
        raise PyvilError(f"the run {folder} is damaged: {name} {fault}. Restore it from a copy.")
    return path


def _learner(
    manifest: dict[str, Any],
    tensors: dict[str, dict[str, Tensor]],
    body: nn.Module | None,
    classifier: nn.Module | None,
) -> Learner:
    network = manifest["network"]
    try:
        backbone = rebuild_backbone(network["backbone"], body)
    except ValueError as error:
        raise PyvilError(str(error)) from error
    backbone.set_finetune(network["finetune"])
    model = new_network(backbone, network["width"], len(manifest["classes"]), manifest["config"])
    model.whiten = Whiten(network["width"]) if network["whiten"] else None
    if network["own_classifier"]:
        if classifier is None:
            raise PyvilError("the classifier is a module of your own: pass classifier=YourModule()")
        model.classifier = copy.deepcopy(classifier)
    if network["site_effect"]:
        model.site_effect = SiteEffect(network["width"], len(manifest["classes"]))
    # Sites are named after weights, which the backbone's library may have renamed since.
    tensors = {
        file: content if file == "backbone" else _renamed(content, backbone.live_name)
        for file, content in tensors.items()
    }
    for site, fields in _renamed(network["priors"], backbone.live_name).items():
        if (kind := fields.pop("kind")) in _PRIORS:
            make_bayesian(model, _PRIORS[kind](**fields), [site])
        else:
            own = {
                k.partition("/")[2]: v
                for k, v in tensors["priors"].items()
                if k.startswith(f"{site}/")
            }
            make_bayesian(model, FamilyPrior(kind, own), [site])
    backbone.load_stored_weights(_renamed(tensors["backbone"], lambda n: n.partition(".")[2]))
    model.load_state_dict(backbone.state_dict(prefix="backbone.") | tensors["head"])
    sites = list(weight_sites(model))
    domain_guides = {
        domain: _guide(tensors[f"domain_guide_{index}"], sites, f"guide{index}")
        for index, domain in enumerate(network["domain_guides"])
    }
    guide, helpers = _guide(tensors["guide"], sites, "guide"), tensors.get("helpers", {})
    loc = guide.gaussian().loc
    if odd := [n for n, (_, site) in weight_sites(model).items() if loc[n].shape != site.shape]:
        raise RuntimeError(f"{odd[0]} has another shape")
    return Learner(model.eval(), guide, domain_guides, network["kl_weight"], helpers)


def _guide(state: dict[str, Tensor], order: list[str], name: str) -> GaussianGuide:
    loc, rho, factor = (
        {key.removesuffix(kind): state[key] for key in sorted(state) if key.endswith(kind)}
        for kind in (".loc", ".rho", ".factor")
    )
    loc = {site: loc[site] for site in order if site in loc} | loc
    guide = guide_for(Gaussian(loc, {site: x.exp() for site, x in rho.items()}, factor), name)
    guide.load_state_dict(state)  # For the very rho that was saved.
    return guide


def _renamed(entries: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    return {rename(name): value for name, value in entries.items()}


def _pack(tensors: Mapping[str, Tensor]) -> bytes:
    # Copied, since safetensors refuses tensors that share memory.
    layout = torch.contiguous_format
    return safetensors.save(
        {n: t.detach().cpu().clone(memory_format=layout) for n, t in tensors.items()}
    )


def _unpack(path: Path) -> dict[str, Tensor]:
    return safetensors.load(path.read_bytes())
