"""What an adapted run keeps of its site, so that it can go on learning without the files."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyvil.data.copies import find_copies
from pyvil.data.examples import Example
from pyvil.data.indexing.index import Data, Row
from pyvil.data.indexing.label_files import is_undecidable
from pyvil.data.indexing.patients import plain_id
from pyvil.errors import PyvilError
from pyvil.runs.keys import Pseudonyms
from pyvil.runs.ledger import own_ids

_COLUMNS = ["digest", "picture", "look", "label", "group", "drawn"]
MOST_UNLABELLED, MOST_LABELLED = 1000, 2000
#: So many labels of each class are the last to be forgotten.
_LEAST_OF_A_CLASS = 50


@dataclass(frozen=True, eq=False)
class SiteMemory:
    """A row for each picture, in the order of their digests. It names no file or patient.

    That order is random, and owes nothing to when an image came. So the first rows are a random
    sample of all that the site ever gave, and the same however it was split into weeks.
    """

    images: pd.DataFrame
    embeddings: Tensor
    #: That of the pseudonyms in the column ``group``, sealed.
    salt: str = ""
    #: The embedding of a view of each of the first rows, for as long as there is no label.
    views: Tensor | None = None
    #: The pictures that someone could not label, so that nobody is asked again.
    undecided: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, site: Data, embeddings: Tensor, earlier: "SiteMemory | None", salt: str
    ) -> "SiteMemory":
        """These images and the earlier ones. A picture counts once, under its latest label."""
        groups, sealed = _pseudonymous(site, earlier.salt if earlier else "", salt)
        marks = {"digest": site.digests, "picture": site.pictures, "look": site.looks}
        drawn = site.table["drawn"].where(site.labelled, "")
        images = site.table.assign(**marks, group=groups, drawn=drawn)[_COLUMNS].astype(object)
        if earlier:
            twins = earlier._twins(site)
            known = _corrected(earlier.images, images[twins >= 0].set_axis(twins[twins >= 0]))
            images = pd.concat([known, images[twins < 0]], ignore_index=True)
            embeddings = torch.cat([earlier.embeddings, embeddings[np.flatnonzero(twins < 0)]])
        order = images["digest"].to_numpy(str).argsort(kind="stable")
        undecided = {
            *site.pictures[is_undecidable(site)].tolist(),
            *(earlier.undecided if earlier else ()),
        }
        memory = cls(images, embeddings.float(), sealed, None, tuple(sorted(undecided)))._select(
            order
        )
        is_blank = (memory.images["label"] == "").to_numpy()
        return memory._select(~is_blank | (is_blank.cumsum() <= MOST_UNLABELLED))

    def bounded(self) -> "SiteMemory":
        """With no more labels than a run keeps."""
        labels = self.images["label"]
        is_spare = (labels.groupby(labels).cumcount() >= _LEAST_OF_A_CLASS).to_numpy()
        labelled = np.flatnonzero(labels != "")
        forgotten = labelled[is_spare[labelled].argsort(kind="stable")][MOST_LABELLED:]
        return self._select(~np.isin(range(len(labels)), forgotten))

    def as_data(self, domain: str) -> Data:
        """Rows that can be fitted to and scored, though their pictures are gone."""
        rows = [
            Row(_Remembered(*marks), f"image {marks[0][:8]}", label, domain, group, drawn=drawn)
            for *marks, label, group, drawn in self.images[_COLUMNS].to_numpy()
        ]
        return Data(pd.DataFrame(rows, columns=Row._fields, dtype=object))

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        images = self.images.to_dict("list")
        return {"salt": self.salt, "images": images, "undecided": list(self.undecided)}, tensors

    @classmethod
    def from_stored(cls, stored: dict[str, Any], tensors: dict[str, Tensor]) -> "SiteMemory":
        images, undecided = (
            pd.DataFrame(stored["images"], dtype=object),
            stored.get("undecided", ()),
        )
        return cls(images, salt=stored["salt"], undecided=tuple(undecided), **tensors)

    def _select(self, rows: np.ndarray) -> "SiteMemory":
        images = self.images.iloc[rows].reset_index(drop=True)
        return replace(self, images=images, embeddings=self.embeddings[rows])

    def _twins(self, site: Data) -> np.ndarray:
        """For each of the site's images, the row of which it is a copy, or -1."""
        rows = {picture: row for row, picture in enumerate(self.images["picture"])}
        twins = np.array([rows.get(picture, -1) for picture in site.pictures], dtype=int)
        rest = site.select(twins < 0)
        twins[twins < 0] = find_copies(rest.looks, list(self.images["look"]), rest.content)
        return twins


class _Remembered(Example):
    """An image of which only the digests are left."""

    digest, is_plain = "", True

    def __init__(self, digest: str, picture: str, look: str) -> None:
        self.digest, self.marks = digest, (picture, look)

    def decoded(self) -> Any:
        raise PyvilError("a run keeps no picture of its site")


def _corrected(known: pd.DataFrame, again: pd.DataFrame) -> pd.DataFrame:
    """A blank cell forgets nothing, so a label that was chosen never passes for a random one."""
    cells = again[["label", "group", "drawn"]]
    corrected = known.copy()
    corrected.update(cells.mask(cells == "").groupby(level=0).last())
    return corrected


def _pseudonymous(site: Data, sealed: str, salt: str) -> tuple[np.ndarray, str]:
    """The site's groups, under the earlier pseudonyms if the user has their key; and the salt."""
    groups, ids = site.table["group"].to_numpy(copy=True), own_ids(site.table)
    if not ids.any():
        return groups, sealed
    pseudonyms = (sealed and Pseudonyms.opened(sealed)) or Pseudonyms.new(salt)
    groups[ids != ""] = [pseudonyms.of(plain_id(name)) for name in ids[ids != ""]]
    return groups, pseudonyms.sealed
