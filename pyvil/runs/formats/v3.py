"""From format 3 (1293308) to 4."""

import re
from typing import Any

from pyvil.runs.formats.stored import Stored
from pyvil.runs.keys import Pseudonyms

#: How much of a digest is kept.
_SHOWN = 16
_KEEPER = {"adaptation": "adapt", "calibration": "calibrate"}
#: The priors under which a run adapts as it did: it sought no scanners, and never held back.
_AS_IT_WAS = {
    "scanner_clarity": 1.1,
    "mixed_spread": 0.0,
    "leftover_levelling": 0.0,
    "most_site_variance": 1e9,
}


def manifest(old: dict[str, Any]) -> dict[str, Any]:
    chain = steps(old["request"], old["calibration"].get("guarantee") == "sample")
    # It kept a user's priors only as those of the weights that were still Bayesian.
    is_own = "prior" in old["request"]["facts"]
    priors = old["network"]["priors"].items() if is_own else ()
    own = {name: dict(prior) for name, prior in priors if not name.startswith(("site_", "backb"))}
    network = old["network"] | {"own_priors": own}
    sites = old.get("sites") and old["sites"] | {"priors": _AS_IT_WAS | old["sites"]["priors"]}
    labels = {"is_numbered": False, "taught": []}
    return old | labels | {"steps": chain, "network": network, "sites": sites}


def steps(request: dict[str, Any], was_calibrated_last: bool = False) -> list[dict[str, Any]]:
    """Its identity was one bag of facts, with those of the last adaptation and calibration."""
    facts = request["facts"]
    at_sites = [_adapt(facts)] if "adaptation" in facts else []
    if "calibration" in facts:
        at_sites.insert(len(at_sites) if was_calibrated_last else 0, _calibrate(facts))
    if at_sites and "limit" in facts:
        at_sites[-1]["settings"]["limit"] = facts["limit"]
    changes = [_step("change", {}, {"weights": facts["changes"]})] if "changes" in facts else []
    return [*_fits(request["config"], facts), *at_sites, *changes]


def files(stored: Stored) -> None:
    """Its ledger held the key to its pseudonyms, and any file name of digits alone was kept."""
    documents, chain = stored.documents, stored.manifest["steps"]
    ledger, findings = documents["ledger"], documents.get("findings", {})
    scored, left_out = documents.get("predictions"), documents.get("left_out")
    has_ids = ledger["patients"] or (scored and any(scored["group"]))
    pseudonyms = Pseudonyms.new(ledger["salt"]) if has_ids else None
    documents["ledger"] = {
        "salt": pseudonyms.sealed if pseudonyms else "",
        "used": _entries(ledger, chain, pseudonyms),
    }
    takes_vectors = stored.manifest["network"]["backbone"]["kind"] == "none"
    for table in filter(None, [scored, left_out]):
        _clean(table, pseudonyms, takes_vectors)
    for doubt in findings.get("doubts", []):
        doubt["path"] = _path(doubt["path"], doubt["digest"], takes_vectors)
        doubt["digest"] = doubt["digest"][:_SHOWN]
    stored.names = {(d, digest[:_SHOWN]): name for (d, digest), name in stored.names.items()}
    _share_out(findings, stored.manifest)
    priors = stored.tensors.get("priors", {})
    own = stored.manifest["network"]["own_priors"]
    stored.tensors["own_priors"] = {n: x for n, x in priors.items() if n.partition("/")[0] in own}


def _step(kind: str, settings: Any, given: Any, config: Any = None) -> dict[str, Any]:
    return {"kind": kind, "settings": settings, "given": given, "config": config, "found": {}}


def _fits(config: dict[str, Any], facts: dict[str, Any]) -> list[dict[str, Any]]:
    settings = {name: facts[name] for name in ["holdout"] if name in facts}
    given: dict[str, Any] = {
        name: facts[name] for name in ("data", "noise", "weights") if name in facts
    }
    if "noise" in facts:
        return [_step("combine", {}, given, config)]
    if config.get("done"):  # Of the steps that made its parent, it kept nothing.
        given["parent"] = given.pop("weights")
        return [_step("train", {}, {}), _step("refine", settings, given, config)]
    if "data" not in facts:
        return [_step("import", settings, given, config)]
    return [_step("train", settings, given | {"prior": facts.get("prior")}, config)]


def _adapt(facts: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(facts["adaptation"][0], str):
        return _step("adapt", {"class_mix": facts["adaptation"]}, {"site": None})
    site, mix, seed, promises = facts["adaptation"]
    given = {"site": site} | {name: facts[name] for name in ("picks", "sample") if name in facts}
    return _step("adapt", {"class_mix": mix, "seed": seed, "promises": promises}, given)


def _calibrate(facts: dict[str, Any]) -> dict[str, Any]:
    on, promises = facts["calibration"]
    if on != "site":
        return _step("calibrate", {"on": on, "promises": promises}, {})
    given = {name: facts[name] for name in ("site", "groups") if name in facts}
    return _step("calibrate", {"on": on, "promises": promises, "drawn_by": "order"}, given)


def _entries(ledger: Any, chain: list[Any], pseudonyms: Pseudonyms | None) -> list[list[Any]]:
    """For each step, what it used. Each pseudonym is hashed again, under the user's key."""
    kinds, used = [step["kind"] for step in chain], list[list[Any]]([] for _ in chain)
    fitted = max(index for index, step in enumerate(chain) if step["config"])
    for use in ("training", "validation", "adaptation", "calibration"):
        places = {
            pseudonyms.of_salted(bytes.fromhex(name)): own
            for name, uses in ledger["patients"].items()
            if pseudonyms and (own := [place for place in uses if uses[place] == use])
        }
        entry = {
            "use": use,
            "pictures": sorted(
                key[:_SHOWN] for key, own in ledger["pictures"].items() if own == use
            ),
            "patients": dict(sorted(places.items())),
            "salt": pseudonyms.sealed if pseudonyms else "",
            "ids_are_local": ledger["ids_are_local"],
            "summarised": ledger["summarised"] if use == "training" else [],
            "named_under": ledger["filed_under"] if use == "training" else [],
        }
        if entry["pictures"] or entry["summarised"]:
            used[kinds.index(_KEEPER[use]) if _KEEPER.get(use) in kinds else fitted].append(entry)
    return used


def _clean(table: dict[str, list[str]], pseudonyms: Pseudonyms | None, takes_vectors: bool) -> None:
    rows = zip(table["path"], table["digest"], table["picture"])
    table["path"] = [_path(path, d, takes_vectors or d == picture) for path, d, picture in rows]
    for name in ("digest", "picture"):
        table[name] = [digest[:_SHOWN] for digest in table[name]]
    table["look"] = [""] * len(table["path"])
    numbers = {group: f"group {n}" for n, group in enumerate(dict.fromkeys(table["group"]), 1)}
    for row, (group, role) in enumerate(zip(table["group"], table["role"])):
        if pseudonyms and group and role != "source":
            table["group"][row] = pseudonyms.of_salted(bytes.fromhex(group))
        elif group:
            table["group"][row] = numbers[group]


def _path(path: str, digest: str, is_array: bool) -> str:
    is_row = is_array and re.fullmatch(r"[0-9]+|.*\[[0-9]+\]", path)
    return path if is_row else f"image {digest[:8]}"


def _share_out(findings: dict[str, Any], manifest: dict[str, Any]) -> None:
    """Give each finding to the step that made it."""
    chain, adaptation = manifest["steps"], findings.get("adaptation")
    for step in chain:
        if step["config"]:
            counts = manifest["data"].get("counts", {}).values()
            images = sum(sum(row.values()) for row in counts)
            step["found"] = {"images": images, "labels": images, "adaptation": None}
            step["found"] |= {name: findings.get(name) for name in ("forecast", "doubts")}
        elif step["kind"] == "adapt" and adaptation:
            step["found"] = {name: adaptation[name] for name in ("images", "labels")}
            step["found"]["adaptation"] = adaptation
        elif step["kind"] == "calibrate" and step is chain[-1]:
            images = manifest["calibration"].get("images") or 0
            step["found"] = {"images": images, "labels": images}
            step["found"]["calibration"] = manifest["calibration"]
