"""Reading runs of earlier format versions as today's. The files stay as they are."""

import json
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from pyvil.analysis.findings import Findings
from pyvil.analysis.prediction import Prediction
from pyvil.data.indexing.patients import counts_separately
from pyvil.errors import PyvilError
from pyvil.files import fingerprint
from pyvil.models.layers import SiteEffect
from pyvil.runs.anonymity import anonymous, without_paths
from pyvil.runs.ledger import ADAPTATION, CALIBRATION, TRAINING, VALIDATION, Ledger
from pyvil.runs.record import NO_DIGEST, UNRECORDED, Record
from pyvil.training.config import stage_names

_COLUMNS = ("group", "digest", "picture")


def check_version(manifest: Any, newest: int, path: Path) -> int:
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if not isinstance(version, int):
        raise PyvilError(f"{path} is damaged: it has no format version")
    if version > newest:
        raise PyvilError(
            f"{path} has format version {version}, which is newer than this pyvil reads "
            f"({newest}). Upgrade pyvil."
        )
    return version


def manifest_from_v1(manifest: dict[str, Any]) -> dict[str, Any]:
    return manifest | {
        "request": request_from_v1(manifest["request"] | {"config": manifest["config"]}),
        "calibration": manifest["calibration"] | {"scales_information": True},
    }


def request_from_v1(request: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had one dict for all stages. What was not a default must have been asked for."""
    values = dict(request["config"])
    method = values.pop("method")
    defaults = json.loads(files("pyvil.runs").joinpath("defaults_v1.json").read_bytes())
    frozen = defaults["frozen"]
    kind = "frozen" if values["finetune"] == "none" else "finetuned"
    own = defaults["small-cnn" if values["backbone"] == "small-cnn" else kind]
    asked = [name for name, value in values.items() if (frozen | own).get(name, value) != value]
    stages = [{"name": name, "values": values, "asked": asked} for name in stage_names(method)]
    facts: dict[str, Any] = {
        name: request[name] for name in ("holdout", "data", "weights") if name in request
    }
    if fitted := request.get("calibration"):
        facts["calibration"] = [fitted[name] for name in ("fitted_on", "coverage", "max_error")]
        facts["site"] = UNRECORDED
    return {"config": {"method": method, "stages": stages}, "facts": facts}


def manifest_from_v2(manifest: dict[str, Any]) -> dict[str, Any]:
    """Version 2 did not record a calibration's groups, nor which limits were asked for."""
    facts = manifest["request"]["facts"]
    if "calibration" in facts:
        on, *limits = facts["calibration"]
        facts |= {"calibration": [on, _promises_from_v2(facts, *limits)], "groups": UNRECORDED}
    if "adaptation" in facts:
        *given, promises = facts["adaptation"]
        limits = [promises.pop("coverage"), promises.pop("max_error")]
        facts |= {"adaptation": [*given, _promises_from_v2(promises, *limits)]}
    if facts.keys() & {"calibration", "adaptation"}:
        facts |= {"picks": UNRECORDED, "limit": UNRECORDED}
    has_effect = "site_effect.safetensors" in manifest["files"]
    is_whitened = manifest["config"].get("head") == "linear" and bool(manifest["config"]["views"])
    network = manifest["network"] | {"site_effect": has_effect, "whiten": is_whitened}
    return manifest | {"network": network}


def tensors_from_v2(tensors: dict[str, dict[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
    """Version 2 kept a site's effect outside the model."""
    if not (old := tensors.get("site_effect")):
        return tensors
    effect = SiteEffect.of(**old | {"weight": old["weight"].T})
    return tensors | {"head": tensors["head"] | effect.state_dict(prefix="site_effect.")}


def record_from_v2(record: Record, findings: dict[str, Any], fitted: list[str]) -> Record:
    """Version 2 named files and patients, and kept what it had used in four places."""
    scored, left_out = (
        each and _with_all_columns(each) for each in (record.scored, record.left_out)
    )
    tables = [each.images for each in (scored, left_out) if each]
    rows = (
        pd.concat(tables) if tables else pd.DataFrame(columns=[*_COLUMNS, "path", "domain", "role"])
    )
    rows = rows.assign(picture=rows["digest"])[rows["digest"] != ""]

    uses = dict.fromkeys(rows["digest"][rows["role"] == "source"], VALIDATION)
    uses |= dict.fromkeys(fitted, TRAINING) | dict.fromkeys(findings.pop("spent", []), CALIBRATION)
    uses |= dict.fromkeys((findings.get("adaptation") or {}).pop("used", []), ADAPTATION)
    seen = record.provenance
    filed_under = [*seen.sources, *seen.holdout] if any(len(key) == 16 for key in fitted) else []
    ledger = Ledger(fingerprint(seen.fingerprints), counts_separately(rows), uses, {}, filed_under)
    for use, used in rows.groupby(rows["digest"].map(uses)):
        ledger = ledger.recording_table(used, use)

    names = {(row.domain, row.digest): (row.path, row.group, ()) for row in rows.itertuples()}
    if doubts := findings.get("doubts"):
        digests = dict(zip(rows["path"], rows["digest"]))
        for doubt in doubts:
            doubt["digest"] = digests.get(doubt["path"]) or fingerprint(ledger.salt, doubt["path"])
            names.setdefault((doubt["domain"], doubt["digest"]), (doubt["path"], "", ()))
        findings["doubts"] = without_paths(pd.DataFrame(doubts)).to_dict("records")
    if left_out:  # Its forecast was worked out from these on demand.
        right = {name: left_out[name].correct.double().mean().item() for name in left_out.domains}
        findings["forecast"] = {"accuracies": right, "basis": "retraining"}
    if scored and not len(rows):  # Format 1 kept no digests, so its rows go by their numbers.
        numbers = [f"{NO_DIGEST}{row}" for row in range(len(scored))]
        scored = replace(scored, images=scored.images.assign(digest=numbers))
        names = {(r.domain, r.digest): (r.path, "", ()) for r in scored.images.itertuples()}
    return replace(
        record,
        ledger=ledger,
        scored=scored and anonymous(scored, ledger),
        left_out=left_out and anonymous(left_out, ledger),
        findings=Findings.from_json(findings),
        names=names,
    )


def _with_all_columns(prediction: Prediction) -> Prediction:
    lacking = [name for name in _COLUMNS if name not in prediction.images]
    return replace(prediction, images=prediction.images.assign(**dict.fromkeys(lacking, "")))


def _promises_from_v2(others: dict[str, Any], coverage: float, max_error: float) -> dict[str, Any]:
    """Those that differ from the defaults of the day. It takes them out of ``others``."""
    usual = {"confidence": 0.9, "per_class": False, "positive": None, "sensitivity": None}
    given = {name: others.pop(name, value) for name, value in usual.items()}
    given |= {"coverage": coverage, "max_error": max_error}
    usual |= {"coverage": 0.9, "max_error": 0.05}
    return {name: value for name, value in given.items() if value != usual[name]}
