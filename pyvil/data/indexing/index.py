"""The index of a data set: which examples there are, and their labels and domains."""

import html
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyvil.data.copies import find_copies
from pyvil.data.examples import Example
from pyvil.errors import PyvilError, listing, unknown
from pyvil.files import fingerprint

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "crossval", "dev", "id_val"], "val"),
    **dict.fromkeys(["test", "testing", "id_test"], "test"),
}
#: How an image came to be labelled: it was picked by ``suggest``, referred by the run, answered by
#: it and audited, or sought out as an example. None of those is a random sample of the site.
PICKED, REFERRED, ANSWERED, EXAMPLE = CHOSEN = ("picked", "referred", "answered", "example")
RANDOM = "random"
#: A run stores only half of a digest. Its fingerprints of the data cover the other half too, so
#: they cannot be worked out again from its folder and a guess at the patients' ids.
SHOWN = 16


class Row(NamedTuple):
    """One example. An empty text means not given."""

    example: Example
    path: str
    label: str = ""
    domain: str = ""
    group: str = ""
    split: str = ""
    #: One of ``CHOSEN``, whose labels are no random sample; or ``random`` if ``suggest`` drew the
    #: image to test the run, so that its label does not adapt it.
    drawn: str = ""
    #: The name and the text of each other cell of its row, if it came from a table.
    others: tuple[tuple[str, str], ...] = ()
    #: Where in that table, for messages.
    line: str = ""


@dataclass(frozen=True)
class Problem:
    """Something wrong with a file, a folder or a domain."""

    path: str
    reason: str


@dataclass(frozen=True)
class FileCount:
    """How many files of one kind, such as ``.txt``, a folder holds."""

    folder: str
    kind: str
    count: int


class Data:
    """Labelled examples from several domains, as :func:`pyvil.load_data` returns them.

    ``data["sketch"]`` is one domain. ``data.table`` has a row per example, with its ``path``,
    ``label``, ``domain``, ``group``, ``split``, ``drawn`` and ``others``. No pixels are held.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        origin: dict[str, Any] | None = None,
        left_out: Sequence[Problem] = (),
        passed_over: Sequence[FileCount] = (),
        barren: Sequence[Problem] = (),
    ) -> None:
        self.table = table.reset_index(drop=True)
        for column in sorted({"drawn", "line"} - set(table)):
            self.table[column] = ""
        if "others" not in table:
            self.table["others"] = pd.Series([()] * len(table), dtype=object)
        #: The arguments that make ``load_data`` read this again, if it came from disk.
        self.origin = origin
        #: Images that lie in no class folder.
        self.left_out = list(left_out)
        #: The files that are not images.
        self.passed_over = list(passed_over)
        #: Domain and class folders that yield no image.
        self.barren = list(barren)

    @classmethod
    def from_rows(cls, rows: Iterable[Row], left_out: Sequence[Problem] = ()) -> "Data":
        """The data of these rows, once their names and vectors are found consistent."""
        table = pd.DataFrame(list(rows), columns=Row._fields, dtype=object)
        if table.empty:
            raise PyvilError("the data holds no images")
        for column, kind in [("label", "classes"), ("domain", "domains")]:
            # macOS writes accents decomposed; the same name must stay the same class.
            names = {name: unicodedata.normalize("NFC", name) for name in set(table[column])}
            check_spelling(set(names.values()), kind)
            table[column] = table[column].map(names).astype(object)
        if len({example.is_features for example in table["example"]}) > 1:
            raise PyvilError("the data mixes images and feature vectors")
        if table["example"][0].is_features:
            widths = table["example"].map(lambda example: len(example.content()))
            if len(odd := table["path"][widths != widths[0]]):
                raise PyvilError(
                    f"feature vectors differ in length: row {table['path'][0]} has {widths[0]} "
                    f"values, and row {odd.iloc[0]} has {widths[odd.index[0]]}"
                )
        return cls(table, left_out=left_out)

    @property
    def classes(self) -> list[str]:
        """The labels that occur, with numbers in order of value."""
        return natural_order(set(self.table["label"]) - {""})

    @property
    def domains(self) -> list[str]:
        """The domains, in the same kind of order as ``classes``."""
        return natural_order(set(self.table["domain"]))

    @property
    def examples(self) -> list[Example]:
        """For each row, an object whose ``content()`` is its picture or vector."""
        return list(self.table["example"])

    @property
    def digests(self) -> np.ndarray:
        """For each row, a digest of its file."""
        return np.array([example.digest[:SHOWN] for example in self.examples], dtype=str)

    @property
    def pictures(self) -> np.ndarray:
        """For each row, a digest of its pixels or its vector."""
        return np.array([example.picture[:SHOWN] for example in self.examples], dtype=str)

    @property
    def looks(self) -> list[str]:
        """For each row, a perceptual hash of its picture, or ``""``."""
        return [example.look for example in self.examples]

    def content(self, row: int) -> Any:
        """One row's picture or vector."""
        return self.table["example"].iloc[row].content()

    def originals(self) -> np.ndarray:
        """For each row, the first that shows its picture, even resized, compressed or trimmed."""
        codes = pd.factorize(self.pictures)[0]
        firsts = np.unique(codes, return_index=True)[1]
        distinct = self.select(firsts)
        found = find_copies(distinct.looks, distinct.looks, distinct.content, earlier_only=True)
        for copy in np.flatnonzero(found >= 0):
            firsts[copy] = firsts[found[copy]]
        return firsts[codes]

    @property
    def labelled(self) -> np.ndarray:
        """Whether each row has a label."""
        return (self.table["label"] != "").to_numpy(copy=True)

    @property
    def rows(self) -> list[Row]:
        """The table, as :meth:`from_rows` takes it."""
        return list(map(Row._make, self.table[list(Row._fields)].to_numpy()))

    @property
    def is_numbered(self) -> bool:
        """Whether the labels were given as integers. The table holds them as text."""
        is_given_so = "is_numbered" in self.table and self.table["is_numbered"].eq(True).all()
        return bool(is_given_so) and all(re.fullmatch(r"0|-?[1-9][0-9]*", n) for n in self.classes)

    @property
    def is_features(self) -> bool:
        """Whether the examples are feature vectors, rather than images."""
        return bool(self.table["example"].iloc[0].is_features)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, domains: str | Sequence[str]) -> "Data":
        names = [domains] if isinstance(domains, str) else list(domains)
        return self.select(self.table["domain"].isin([self.domain_named(n) for n in names]))

    def domain_named(self, name: object) -> str:
        """The name as the data spells it, or an error that offers the nearest."""
        normal = unicodedata.normalize("NFC", str(name))
        if normal not in self.domains:
            raise unknown("domain", normal, self.domains)
        return normal

    def select(self, rows: Any) -> "Data":
        """The examples picked by a boolean mask or by positions."""
        return Data(self.table.iloc[np.asarray(rows)])

    def refuse(self, faults: Iterable[Any]) -> None:
        """Given each row's fault, or nothing, raise one error that says where each one is."""
        rows = zip(self.table["line"], self.table["path"], faults)
        if found := [f"{line or path} {fault}" for line, path, fault in rows if fault]:
            where = f"in {self.origin['source']}" if self.origin else "in the data"
            raise PyvilError(f"{where}:\n  " + listing(found, 20, "\n  "))

    def with_examples(self, examples: Sequence[Example]) -> "Data":
        """A copy in which each row has another example."""
        table = self.table.assign(example=pd.Series(examples, dtype=object))
        return Data(table, self.origin, self.left_out, self.passed_over, self.barren)

    def with_labels(self, labels: Any) -> "Data":
        """A copy in which each row has another label."""
        return Data(self.table.assign(label=labels).astype({"label": object}))

    def in_content_order(self) -> "Data":
        """Sorted by digest, so that the order in which rows and files came leaves no trace."""
        keys = [(r.example.digest, r.example.exact_digest, *r[2:-2], r.path) for r in self.rows]
        return self.select(np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=int))

    def sample(self, count: int, seed: int = 0) -> "Data":
        """At most ``count`` examples of each domain, drawn at random."""
        shuffled = self.table.sample(frac=1, random_state=seed)
        return self.select(np.sort(shuffled.groupby("domain").head(count).index))

    def codes(self, column: str, names: Sequence[str]) -> np.ndarray:
        """Each example's position in ``names``, or -1."""
        return pd.Index(names, dtype=object).get_indexer(self.table[column]).astype(np.int64)

    def counts(self) -> pd.DataFrame:
        """Examples by domain and class."""
        counts = self.table.groupby(["domain", "label"]).size().unstack(fill_value=0)
        return counts.reindex(index=self.domains, columns=self.classes, fill_value=0)

    def fingerprints(self) -> dict[str, str]:
        """For each domain, a digest of its contents, labels, groups and splits, but not paths."""
        return {
            domain: fingerprint(
                [example.digest for example in rows["example"]],
                rows[["label", "group", "split"]].to_numpy().tolist(),
            )
            for domain, rows in self.table.groupby("domain")
        }

    def __repr__(self) -> str:
        return f"{self._title()}\n{self.counts()}"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self._title())}</p>{self.counts().to_html(max_cols=20)}"

    def _title(self) -> str:
        return f"{len(self):,} examples, {len(self.domains)} domains, {len(self.classes)} classes"


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted with numbers by value, so that the labels 0 to 11 keep their indices."""

    def key(name: str) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]+)", name)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], name

    return sorted(names, key=key)


def how_drawn(cell: str) -> str:
    """What a cell of the column ``drawn`` says."""
    word = unicodedata.normalize("NFKC", cell).casefold().strip(" .")
    return word if word in (*CHOSEN, RANDOM) else ""


def whole_number(name: str) -> str:
    """``1.0`` is ``1``. Any other name, such as ``01`` or ``1.10``, is itself."""
    return re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", name)


def check_spelling(names: set[str], kind: str) -> None:
    """Refuse two names that are probably one."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(".").split()
        other = seen.setdefault(whole_number(" ".join(words)), name)
        if other != name:
            raise PyvilError(
                f"the {kind} '{other}' and '{name}' differ only in case, spacing, a full stop or "
                "a decimal zero. Give them one spelling if they are the same, or clearly different "
                "names if not."
            )
