"""The images of one site, as `adapt`, `suggest`, `check` and `calibrate` take them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyvil.data.audit import require_readable
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data, load_site
from pyvil.errors import PyvilError, listing, warn
from pyvil.runs.run import Run


def open_site(
    run: Run,
    sources: Sequence[Any],
    *,
    domain: str | None = None,
    labels: int | None = None,
    data: Any = None,
    seed: int = 0,
    skip_unreadable: bool = False,
) -> tuple[Data, np.ndarray]:
    """The site, and the labels that a rehearsal on ``domain`` hides from it."""
    if (domain is None) == (not sources):
        raise PyvilError("give either a site's images, or a held-out domain to rehearse on")
    if labels is not None and (domain is None or labels < 0):
        raise PyvilError("labels is how many of a domain's to show: give domain, and 0 or more")
    if not 0 <= seed < 2**32:
        raise PyvilError(f"seed is {seed}; it must be from 0 to 2**32 - 1")
    if domain is not None:
        whole = (run.provenance.reload() if data is None else load_data(data))[domain]
        if whole.domains[0] in run.sources:
            raise PyvilError(f"'{domain}' is a source domain, which the run was trained on")
        sources = [_without_copies(whole)]
    site = load_site(*sources, classes=run.classes, vectors=run.predictor.takes_vectors)
    site = require_readable(
        run.predictor.read(site), skip_unreadable or run.predictor.settings.skip_unreadable
    )
    site = unseen(run, site)
    hidden = np.full(len(site), "", dtype=object)
    if domain is not None:
        rows = np.random.default_rng(seed).permutation(len(site))[labels or 0 :]
        hidden[rows] = site.table["label"].to_numpy()[rows]
        site = relabelled(site, np.where(hidden == "", site.table["label"], ""))
    return site, hidden


def unseen(run: Run, site: Data) -> Data:
    """The site, less any stray images of the sources. Most of it must be new."""
    seen = run.provenance.was_fitted(site) & ~np.isin(digests(site), run.record.findings.spent)
    if (scored := run.record.scored) is not None and "digest" in scored.images:
        validation = scored.images.loc[scored.images["role"] == "source", "digest"]
        seen |= np.isin(digests(site), validation.to_numpy(str))
    if seen.any():
        paths = listing(list(site.table["path"][seen]), 3)
        fault = f"the run was trained on {seen.sum()} of the site's {len(site)} images ({paths})"
        if seen.mean() > 0.5:
            raise PyvilError(f"{fault}. Pass images of a new site.")
        warn(f"{fault}: they are left out")
    return site.select(~seen)


def digests(site: Data) -> np.ndarray:
    return np.array([example.digest for example in site.examples], dtype=str)


def is_labelled(site: Data) -> np.ndarray:
    return (site.table["label"] != "").to_numpy(copy=True)


def relabelled(site: Data, labels: Any) -> Data:
    return Data(site.table.assign(label=labels).astype({"label": object}))


def with_relatives(site: Data, rows: np.ndarray) -> np.ndarray:
    """A mask of these images, and of the others in their groups."""
    groups = site.table["group"]
    return rows | groups.isin(set(groups[rows]) - {""}).to_numpy()


def _without_copies(data: Data) -> Data:
    """A benchmark may hold one image under two labels, which a site may not."""
    return data.select(~data.table["example"].map(_identity).duplicated())


def _identity(example: Any) -> Any:
    try:
        return example.digest
    except PyvilError:  # An unreadable file is named when the images are checked.
        return id(example)
