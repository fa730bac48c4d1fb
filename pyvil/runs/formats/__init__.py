"""The door: what earlier releases stored becomes today's format here, one step a format.

A step takes and changes plain JSON and tensors, so it does not move when the code does. The files
stay as they are. Nothing outside this folder knows an earlier format.
"""

from pathlib import Path
from typing import Any

from pyvil.errors import PyvilError
from pyvil.runs.formats import v1, v2, v3
from pyvil.runs.formats.stored import Stored

FORMAT_VERSION = 4
#: Files that only earlier formats have.
RETIRED_FILES = ("fitted.json", "findings.json", "site_effect.safetensors")
_STEPS = {1: v1, 2: v2, 3: v3}


def check_version(manifest: Any, newest: int, path: Path) -> int:
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if not isinstance(version, int) or version < 1:
        raise PyvilError(f"{path} is damaged: it has no format version")
    if version > newest:
        raise PyvilError(
            f"{path} has format version {version}, which is newer than this pyvil reads "
            f"({newest}). Upgrade pyvil."
        )
    return version


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """It keeps its ``format_version``, which says what the other files need."""
    for version in range(manifest["format_version"], FORMAT_VERSION):
        manifest = _STEPS[version].manifest(manifest)
    return manifest


def upgrade_files(stored: Stored) -> None:
    """The files beside a manifest that has been through :func:`upgrade_manifest`."""
    for version in range(stored.manifest["format_version"], FORMAT_VERSION):
        _STEPS[version].files(stored)


def upgrade_pending(pending: Any) -> list[dict[str, Any]]:
    """The steps that an unfinished run was asked for."""
    if isinstance(pending, list):
        return pending
    return v3.steps(pending if "facts" in pending else v1.request(pending))


def upgrade_ensemble(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["format_version"] == 1:
        return {"runs": list(map(str, range(manifest.get("runs", 0)))), "calibration": {}}
    return manifest
