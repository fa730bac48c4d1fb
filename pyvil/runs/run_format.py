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
from pyvil.analysis.novelty import Reference
from pyvil.analysis.prediction import BAGS, Prediction
from pyvil.analysis.target import Target, target_named
from pyvil.data.fitted_reading import Reading
from pyvil.errors import PyvilError
from pyvil.files import file_sha256, read_json
from pyvil.guides import Gaussian, GaussianGuide
from pyvil.guides.mean_field import guide_for
from pyvil.methods.learner import Learner
from pyvil.models import NormalPrior, ScaleMixturePrior, make_bayesian
from pyvil.models.backbones.hub import rebuild_backbone
from pyvil.models.backbones.tuning import Tuning
from pyvil.models.bayesian import weight_sites
from pyvil.models.layers import Dense, SiteEffect, Whiten
from pyvil.models.priors import FamilyPrior
from pyvil.runs import formats
from pyvil.runs.chain import Chain
from pyvil.runs.formats import FORMAT_VERSION
from pyvil.runs.formats.stored import Stored
from pyvil.runs.ledger import Entry
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Provenance, Record
from pyvil.runs.site_memory import SiteMemory
from pyvil.runs.sources import Sources
from pyvil.training.isolation import isolated, pick_device
from pyvil.training.networks import new_network, set_precision
from pyvil.version import __version__

MANIFEST = "run.json"
#: Where a new run is written before it replaces an old one.
STAGED = ".work/.staged"
_TENSORS = (
    "backbone head guide domain_guide_[0-9]* priors own_priors helpers reference sites "
    "predictions left_out site_memory"
)
#: Globs for the files of a run. The manifest goes first, when they are deleted.
RUN_FILES = (
    *(f"{name}.json" for name in ("run", "ledger", "predictions", "left_out", "site_memory")),
    *(f"{name}.safetensors" for name in _TENSORS.split()),
    "history.csv",
    *formats.RETIRED_FILES,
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
    used = [list(map(vars, step.used)) for step in record.chain.steps]
    yield "ledger.json", json.dumps({"salt": record.salt, "used": used}).encode()
    reference = vars(predictor.reference) if predictor.reference else {}
    for name, tensors in {
        "priors": _prior_tensors(_site_priors(learner)),
        "own_priors": _prior_tensors(learner.priors),
        "helpers": learner.helpers,
        "sites": predictor.sources.to_tensors() if predictor.sources else {},
        "reference": {name: value for name, value in reference.items() if value is not None},
    }.items():
        if tensors:
            yield f"{name}.safetensors", _pack(tensors)
    if predictor.memory:
        rows, embeddings = predictor.memory.to_stored()
        yield "site_memory.json", json.dumps(rows).encode()
        yield "site_memory.safetensors", _pack(embeddings)
    for name, each in [("predictions", record.scored), ("left_out", record.left_out)]:
        if each is not None:
            yield f"{name}.json", json.dumps(each.images.to_dict("list")).encode()
            tensors = {"log_probs": each.raw_log_probs, "mutual_information": each.raw_information}
            tensors |= {} if each.novelty is None else {"novelty": each.novelty}
            yield f"{name}.safetensors", _pack(tensors)


def describe(predictor: Predictor, record: Record, checksums: Mapping[str, str]) -> dict[str, Any]:
    """The manifest."""
    learner, classifier = predictor.learner, predictor.learner.model.classifier
    return {
        "format_version": FORMAT_VERSION,
        "classes": predictor.classes,
        "taught": list(predictor.taught),
        "is_numbered": predictor.target.is_numbered,
        "preprocessing": preprocessing(predictor),
        "config": record.config.to_dict(),
        "calibration": asdict(predictor.calibration),
        "data": vars(record.provenance),
        "network": {
            "backbone": learner.backbone.spec,
            "finetune": learner.backbone.tuning.part,
            "width": len(learner.model.standardize.mean),
            "own_classifier": not any(isinstance(layer, Dense) for layer in classifier.modules()),
            "site_effect": learner.model.site_effect is not None,
            "whiten": learner.model.whiten is not None,
            "kl_weight": learner.kl_weight,
            "priors": _prior_fields(_site_priors(learner)),
            "own_priors": _prior_fields(learner.priors),
            "domain_guides": list(learner.domain_guides),
        },
        "sites": predictor.sources and predictor.sources.to_json(),
        "versions": library_versions(),
        "steps": record.chain.to_json(),
        "files": dict(checksums),
    }


def library_versions() -> dict[str, str]:
    return {"pyvil": __version__} | {name: metadata.version(name) for name in _LIBRARIES}


def preprocessing(predictor: Predictor) -> dict[str, Any] | None:
    spec = predictor.learner.backbone.spec
    if predictor.takes_vectors:
        reading = predictor.reading
        return {"reading": reading.to_dict()} if reading.columns or reading.bags else None
    return {
        "image_size": predictor.settings.image_size,
        "decode": "apply the EXIF orientation, convert to sRGB, lay transparency on white",
        "reading": predictor.reading.to_dict(),
        "resize": "the whole image to a square, with Pillow's bicubic filter; no crop",
        "mean": spec["mean"],
        "std": spec["std"],
    }


@torch.inference_mode(False)  # Tensors made within it could never be explained or trained.
def deserialize(
    folder: Path, device: str, backbone: nn.Module | None, classifier: nn.Module | None
) -> tuple[Predictor, Record]:
    stored = read_files(folder)
    manifest, tensors = stored.manifest, stored.tensors
    try:
        with isolated():
            learner = _learner(manifest, tensors, backbone, classifier)
        record = _record(folder, stored, learner.digest())
        reference = Reference(**tensors["reference"]) if "reference" in tensors else None
        sites = manifest["sites"]
        sources = Sources.from_stored(sites, tensors["sites"]) if sites else None
        rows = stored.documents.get("site_memory")
        memory = SiteMemory.from_stored(rows, tensors["site_memory"]) if rows else None
    except (KeyError, TypeError) as error:
        raise PyvilError(f"{folder / MANIFEST} is damaged: {error!r}") from error
    except (AttributeError, RuntimeError) as error:
        raise PyvilError(f"the weights in {folder} do not fit the network: {error}") from error
    settings, calibration = record.config.settings, Calibration(**manifest["calibration"])
    set_precision(learner.to(pick_device(device)), settings.precision)
    reading = Reading.from_dict((manifest["preprocessing"] or {}).get("reading"))
    parts = settings, calibration, reference, reading, sources, memory, tuple(manifest["taught"])
    if calibration.positive is not None:
        try:
            _target(manifest).screened(calibration.positive)
        except PyvilError as error:
            raise PyvilError(
                f"{folder / MANIFEST} is damaged: its calibration has an {error}"
            ) from error
    return Predictor(learner, _target(manifest), *parts), record


def read_files(folder: Path, weights: bool = True) -> Stored:
    """In today's format. Without ``weights``, the only tensors are the saved predictions'."""
    stored = Stored(manifest := read_manifest(folder), {}, {})
    for file in map(Path, manifest["files"]):
        if file.suffix == ".json":
            stored.documents[file.stem] = read_json(verified(folder, manifest, file.name))
        elif file.suffix == ".safetensors" and (
            weights or file.stem in ("predictions", "left_out")
        ):
            stored.tensors[file.stem] = _unpack(verified(folder, manifest, file.name))
    try:
        formats.upgrade_files(stored)
    except (KeyError, TypeError) as error:
        raise PyvilError(f"{folder / MANIFEST} is damaged: {error!r}") from error
    return stored


def _record(folder: Path, stored: Stored, weights: str) -> Record:
    manifest, ledger = stored.manifest, stored.documents["ledger"]
    steps = [
        replace(step, used=tuple(Entry(**entry) for entry in used))
        for step, used in zip(Chain.from_json(manifest["steps"]).steps, ledger["used"])
    ]
    history = verified(folder, manifest, "history.csv").read_bytes().strip()
    return Record(
        Chain(tuple(steps)),
        weights,
        Provenance(**manifest["data"]),
        pd.read_csv(io.BytesIO(history)) if history else pd.DataFrame(),
        saved_predictions(stored),
        saved_predictions(stored, "left_out"),
        ledger["salt"],
        stored.names,
    )


def read_manifest(folder: Path) -> dict[str, Any]:
    """In today's format, with the values that no checksum covers checked."""
    path = locate(folder, MANIFEST)
    if not path.is_file():
        if any(folder.glob(".work/*")):
            raise PyvilError(f"{folder} is an unfinished run. Repeat its command to resume it.")
        state = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise PyvilError(f"{folder} is not a run folder: it {state}")
    manifest = read_json(path)
    formats.check_version(manifest, FORMAT_VERSION, path)
    try:
        manifest = formats.upgrade_manifest(manifest)
        calibration = Calibration(**manifest["calibration"])
        Reading.from_dict((manifest["preprocessing"] or {}).get("reading"))
        settings = Chain.from_json(manifest["steps"]).config.settings
        classes, spec = manifest["classes"], manifest["network"]["backbone"]
        checks = {
            "classes": len(set(classes)) == len(classes) and all(type(c) is str for c in classes),
            "calibration": len(calibration.class_thresholds or classes) == len(classes),
            "normalisation": min(spec["std"]) > 0 and all(abs(m) < 1e6 for m in spec["mean"]),
            "config": manifest["config"]["image_size"] == settings.image_size,
            "files": all(Path(name).name == name for name in manifest["files"].keys()),  # noqa: SIM118
            "data": "fingerprints" in manifest["data"],
        }
        if faults := [name for name, holds in checks.items() if not holds]:
            raise ValueError(f"its {faults[0]} cannot be right")
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise PyvilError(f"{path} is damaged: {reason}. Restore it from a copy.") from error
    return manifest


def saved_predictions(stored: Stored, name: str = "predictions") -> Prediction | None:
    if name not in stored.documents:
        return None
    manifest, tensors = stored.manifest, stored.tensors[name]
    images = pd.DataFrame(stored.documents[name], dtype=object)
    columns = tensors["log_probs"], tensors["mutual_information"]
    classes, calibration = manifest["classes"], Calibration(**manifest["calibration"])
    novelty, target = tensors.get("novelty"), _target(manifest)
    found = Prediction(*columns, classes, images, calibration, novelty=novelty, asked=target)
    return replace(found, unit=BAGS) if manifest["config"].get("bags") else found


def _target(manifest: dict[str, Any]) -> Target:
    kind, argument = target_named(manifest["config"].get("target", Target.name))
    return kind(manifest["classes"], argument, manifest["is_numbered"])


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
    backbone.tune(Tuning(network["finetune"]))
    target = _target(manifest).without(manifest["taught"])
    model = new_network(backbone, network["width"], target, manifest["config"])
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
    priors = _priors(_renamed(network["priors"], backbone.live_name), tensors.get("priors", {}))
    for site, prior in priors.items():
        make_bayesian(model, prior, [site])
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
    own_priors = _priors(network["own_priors"], tensors.get("own_priors", {}))
    return Learner(model.eval(), guide, domain_guides, network["kl_weight"], helpers, own_priors)


def _site_priors(learner: Learner) -> dict[str, Any]:
    priors = {name: site.prior for name, (_, site) in weight_sites(learner.model).items()}
    return _renamed(priors, learner.backbone.stored_name)


def _prior_fields(priors: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {kind: name for name, kind in _PRIORS.items()}
    return {
        site: {"kind": kinds[type(p)]} | asdict(p) if type(p) in kinds else {"kind": p.family}
        for site, p in priors.items()
    }


def _prior_tensors(priors: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        f"{site}/{name}": value
        for site, prior in priors.items()
        for name, value in getattr(prior, "parameters", {}).items()
    }


def _priors(fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The inverse of those two."""

    def prior(site: str, kind: str, **values: Any) -> Any:
        own = {n.partition("/")[2]: x for n, x in tensors.items() if n.startswith(f"{site}/")}
        return _PRIORS[kind](**values) if kind in _PRIORS else FamilyPrior(kind, own)

    return {site: prior(site, **values) for site, values in fields.items()}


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
