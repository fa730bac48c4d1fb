"""Reading the manifests of earlier format versions as today's. The files stay as they are."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

from pyvil.errors import PyvilError
from pyvil.runs.record import UNRECORDED
from pyvil.training.config import stage_names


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
