"""From format 2 (757ba93) to 3."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyvil.data.indexing.patients import counts_separately, is_running_number
from pyvil.files import fingerprint
from pyvil.runs.formats.stored import Stored

_USES = ("training", "validation", "adaptation", "calibration")
_USUAL = {"coverage": 0.9, "max_error": 0.05, "confidence": 0.9, "per_class": False}


def manifest(old: dict[str, Any]) -> dict[str, Any]:
    facts = old["request"]["facts"]
    if "calibration" in facts:
        on, coverage, max_error = facts["calibration"]
        facts["calibration"] = [
            on,
            _unusual(facts | {"coverage": coverage, "max_error": max_error}),
        ]
    if "adaptation" in facts:
        facts["adaptation"][-1] = _unusual(facts["adaptation"][-1])
    # It also said which decoder to use, of which there is now one.
    ((old["preprocessing"] or {}).get("reading") or {}).pop("legacy", None)
    has_effect = "site_effect.safetensors" in old["files"]
    is_whitened = old["config"].get("head") == "linear" and bool(old["config"]["views"])
    network = old["network"] | {"site_effect": has_effect, "whiten": is_whitened}
    return old | {"network": network, "sites": None}


def files(stored: Stored) -> None:
    """It named files and patients, and kept what it had used in four places."""
    documents = stored.documents
    tables = {n: _table(documents[n]) for n in ("predictions", "left_out") if n in documents}
    rows = pd.concat([_table({}), *tables.values()])
    stored.names |= {(r.domain, r.digest): (r.path, r.group, ()) for r in rows.itertuples()}
    ledger = documents["ledger"] = _ledger(stored, rows)
    for name, table in tables.items():
        groups = [row.group and _pseudonym(row, ledger["salt"]) for row in table.itertuples()]
        documents[name] = table.assign(group=groups).to_dict("list")
    findings, digests = (
        documents.setdefault("findings", {}),
        dict(zip(rows["path"], rows["digest"])),
    )
    for doubt in findings.get("doubts", []):
        doubt["digest"] = digests.get(doubt["path"]) or fingerprint(ledger["salt"], doubt["path"])
        stored.names.setdefault((doubt["domain"], doubt["digest"]), (doubt["path"], "", ()))
    if "left_out" in tables:  # Its forecast was worked out from these on demand.
        predicted = stored.tensors["left_out"]["log_probs"].argmax(1)
        is_right = tables["left_out"]["label"] == np.array(stored.manifest["classes"])[predicted]
        accuracies = is_right.groupby(tables["left_out"]["domain"]).mean().to_dict()
        findings["forecast"] = {"accuracies": accuracies, "basis": "retraining"}
    _move_site_effect(stored)
    if (kept := stored.tensors.get("reference", {})) and -1 in kept.get("domains", ()):
        # It kept no groups, and some of a site's images twice.
        kept["groups"] = kept["embeddings"].unique(dim=0, return_inverse=True)[1]


def _unusual(promises: dict[str, Any]) -> dict[str, Any]:
    """Those that differ from the defaults of the day."""
    names = [*_USUAL, "positive", "sensitivity"]
    return {n: promises[n] for n in names if n in promises and promises[n] != _USUAL.get(n)}


def _table(columns: dict[str, list[str]]) -> pd.DataFrame:
    names = ["path", "label", "domain", "role", "group", "digest", "picture"]
    return pd.DataFrame(columns, dtype=object).reindex(columns=names, fill_value="").astype(object)


def _pseudonym(row: Any, salt: str) -> str:
    name = row.group.removeprefix(f"{row.domain}/").encode(errors="surrogateescape")
    return hashlib.blake2b(name, digest_size=10, key=salt.encode()).hexdigest()


def _ledger(stored: Stored, rows: pd.DataFrame) -> dict[str, Any]:
    findings = stored.documents.get("findings", {})
    rows = rows[(rows["digest"] != "") & ~rows["digest"].str.startswith("#")]
    uses = dict.fromkeys(rows["digest"][rows["role"] == "source"], "validation")
    uses |= dict.fromkeys(stored.documents["fitted"], "training")
    uses |= dict.fromkeys(findings.pop("spent", []), "calibration")
    uses |= dict.fromkeys((findings.get("adaptation") or {}).pop("used", []), "adaptation")
    salt, are_local = fingerprint(stored.manifest["data"]["fingerprints"]), counts_separately(rows)
    patients: dict[str, dict[str, str]] = {}
    for row in rows[rows["digest"].isin(uses) & (rows["group"] != "")].itertuples():
        is_local = are_local and is_running_number(row.group.removeprefix(f"{row.domain}/"))
        place, places = (
            row.domain if is_local else "",
            patients.setdefault(_pseudonym(row, salt), {}),
        )
        places[place] = min(uses[row.digest], places.get(place, _USES[-1]), key=_USES.index)
    return {
        "salt": salt,
        "ids_are_local": are_local,
        "pictures": uses,
        "patients": patients,
        "filed_under": stored.documents.get("named_under", []),
        "summarised": [],
    }


def _move_site_effect(stored: Stored) -> None:
    """It lay outside the model."""
    if old := stored.tensors.pop("site_effect", None):
        width, classes = old["weight"].shape
        unused = {"shift": torch.zeros(width), "centre": torch.zeros(width)}
        unused |= {"scale": torch.ones(()), "precision": torch.zeros(())}
        effect = unused | {"offset": torch.zeros(classes)} | old | {"weight": old["weight"].T}
        stored.tensors["head"] |= {f"site_effect.{name}": x for name, x in effect.items()}
