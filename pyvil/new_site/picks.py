"""Knowing the images that `suggest` picked when they come back with labels.

The CSV cannot say so itself, and people edit and rename it. So the picks are known by their
content, in two ways: from a note in the cache, and by working out the site's order again.
"""

from contextlib import suppress

import numpy as np
from torch import Tensor

from pyvil.analysis.herding import herd, picked_length
from pyvil.data.cache import cache_folder
from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError, warn
from pyvil.files import fingerprint, read_json, write_json
from pyvil.new_site.site_images import digests, is_labelled
from pyvil.runs.run import Run

_LONGEST_ORDER = 500


def note_picks(picks: list[str], pool: list[str]) -> None:
    """Remember that these digests were picked, in this order, from that pool."""
    note = {"picks": picks, "pool": pool}
    try:
        write_json(cache_folder() / "suggested" / f"{fingerprint(note)}.json", note)
    except (OSError, PyvilError) as error:
        warn(f"cannot note the picks ({error}): always pass the whole site along with their labels")


def find_picks(run: Run, site: Data, embeddings: Tensor | None = None) -> np.ndarray:
    """A mask of the labelled images that match a suggestion more closely than chance allows."""
    names, labelled = digests(site), is_labelled(site)
    given, picked = set(names[labelled]), set()
    orders = []
    for path in sorted(cache_folder().glob("suggested/*.json")) if given else ():
        with suppress(OSError, PyvilError, KeyError, TypeError):  # Only a cache.
            note = read_json(path)
            orders.append((note["picks"], note["pool"]))
    if given and not labelled.all():
        embeddings = run.predictor.infer(site).embedding if embeddings is None else embeddings
        orders.append((names[herd(embeddings, min(2 * len(given), _LONGEST_ORDER))], names))
    for order, pool in orders:
        hits = np.array([digest in given for digest in order], dtype=bool)
        picked |= set(order[: picked_length(hits, len(given.intersection(pool)), len(set(pool)))])
    return labelled & np.isin(names, sorted(picked))
