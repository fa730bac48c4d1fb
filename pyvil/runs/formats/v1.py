"""From format 1 (d92d086) to 2."""

import json
from importlib import resources
from typing import Any

from pyvil.runs.formats.stored import Stored
from pyvil.training.config import stage_names


def manifest(old: dict[str, Any]) -> dict[str, Any]:
    return old | {
        "request": request(old["request"] | {"config": old["config"]}),
        "calibration": old["calibration"] | {"scales_information": True},
    }


def request(old: dict[str, Any]) -> dict[str, Any]:
    """It had one dict for all stages. What was not a default must have been asked for."""
    values = dict(old["config"])
    method = values.pop("method")
    defaults = json.loads(resources.files(__package__).joinpath("defaults_v1.json").read_bytes())
    kind = "frozen" if values["finetune"] == "none" else "finetuned"
    usual = (
        defaults["frozen"] | defaults["small-cnn" if values["backbone"] == "small-cnn" else kind]
    )
    asked = [name for name, value in values.items() if usual.get(name, value) != value]
    stages = [{"name": name, "values": values, "asked": asked} for name in stage_names(method)]
    facts: dict[str, Any] = {
        name: old[name] for name in ("holdout", "data", "weights") if name in old
    }
    if fitted := old.get("calibration"):
        facts["calibration"] = [fitted[name] for name in ("fitted_on", "coverage", "max_error")]
    done = int(len(stages) > 1 and bool(facts.get("weights")))  # It began at a parent's weights.
    return {"config": {"method": method, "stages": stages, "done": done}, "facts": facts}


def files(stored: Stored) -> None:
    """It kept no digest of a scored image, so each row goes by its number."""
    if scored := stored.documents.get("predictions"):
        scored["digest"] = [f"#{row}" for row in range(len(scored["path"]))]
    if stored.documents["fitted"]:  # These go by each file's domain and name as well.
        seen = stored.manifest["data"]
        stored.documents["named_under"] = [*seen["sources"], *seen["holdout"]]
