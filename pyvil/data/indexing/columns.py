"""Which columns of a table hold what, and where its images lie."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from pyvil.data.indexing.index import SPLIT_NAMES, whole_number
from pyvil.errors import PyvilError, listing, unknown, warn

ROLES = ("path", "label", "domain", "group", "split", "drawn")
#: What a column whose loss would go unnoticed is often called.
_SYNONYMS = {
    "path": r"(image|img|file)[ _.-]?(id|name|path|index)?|id|id_code",
    "label": r"class([ _.-]?name)?|category|diagnosis|dx|target|finding[ _.-]?labels?",
    "domain": r"site|cent(er|re)|hospital|lab(oratory)?|location|institution|data[ _.-]?set",
    "group": r"(patient|subject|case|lesion|slide|study|seq(uence)?|series|specimen|participant)"
    r"[ _.-]?(id|no|number|(instance)?uid)?",
}
_ROW_NUMBER = re.compile(r"(.*[ _])?id|index|unnamed: \d+")
#: A column with one of these words in its name describes a patient or a file.
_METADATA = re.compile(
    "accession|age|batch|bmi|cent(er|re)|date|day|dob|(fe)?male|fold|gender|hospital|month|mrn|"
    "patient|scanner|sex|site|subject|timestamp|visit|year|zip"
)
#: This many columns whose names differ only by a number are a series.
_SERIES = 4


@dataclass(frozen=True)
class Columns:
    """A table's own names for pyvil's columns. Each field is a keyword and a flag."""

    path_column: str | None = None
    #: One column of names, or a column of 0 and 1 for each class.
    label_column: str | Sequence[str] | None = None
    domain_column: str | None = None
    group_column: str | None = None
    #: ``none`` ignores a column called ``split``.
    split_column: str | None = None
    #: What the table calls its splits, as in ``0=train,1=val``.
    split_values: str | None = None
    #: In a table of features, those that are: names or patterns such as ``f*``.
    feature_columns: str | Sequence[str] | None = None
    #: Where the images lie, at any depth. By default, paths are relative to the table.
    image_folder: str | os.PathLike[str] | None = None
    #: Set by the target. These columns and the label's are then left as text, and are no features.
    findings: Sequence[str] = ()

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Columns":
        if strange := sorted(keywords.keys() - set(KEYWORDS)):
            raise unknown("keyword", strange[0], KEYWORDS)
        return cls(**keywords)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def to_json(self) -> dict[str, Any]:
        """Those that are given, valid from any working directory."""
        folder = self.image_folder and os.path.abspath(self.image_folder)  # noqa: PTH100
        return {n: value for n, value in (asdict(self) | {"image_folder": folder}).items() if value}

    @property
    def wanted(self) -> set[str]:
        """The names that mark a header, as :func:`folded` spells them."""
        given = [name for role in ROLES for name in self._given(role, [])]
        return {*ROLES, *map(folded, given)}

    def positions(
        self, header: Sequence[str], required: Sequence[str], source: str
    ) -> dict[str, list[int]]:
        """Where each role's column is. Only the label can have several."""
        names, found, faults = list(map(folded, header)), dict[str, list[int]](), []
        roles = [role for role in ROLES if role != "label" or not self.findings]
        for role in roles:
            given = self._given(role, names)
            for name in given or [role]:
                if names.count(folded(name)) > 1:
                    faults.append(f"has two columns called '{name}'")
                elif folded(name) in names:
                    found.setdefault(role, []).append(names.index(folded(name)))
                elif given:
                    faults.append(f"has no column '{name}', which {role}_column names")
        unused = [
            name for index, name in enumerate(header) if not any(index in p for p in found.values())
        ]
        if missing := [
            role for role in required if role not in found and not self._given(role, names)
        ]:
            faults.append(f"has no column {listing(missing)}")
        if faults:
            guesses = [f"{r}_column '{n}'" for r in missing if (n := looks_like(r, unused))]
            raise PyvilError(
                f"{source} {', and '.join(faults)}. It has: "
                f"{listing([repr(name[:40]) for name in header], 20)}. Name its own columns with "
                "path_column, label_column (several, if each class has one), domain_column and "
                "group_column, and the folder of its images with image_folder."
                + (f" Perhaps: {', '.join(guesses)}." if guesses else "")
            )
        for role in ("label", "group", "split"):
            if role in roles and role not in found and (near := looks_like(role, unused)):
                warn(
                    f"{source}: the column '{near}' is ignored. Did you mean '{role}'? "
                    f"Then name it with {role}_column."
                )
        return found

    def splits(self, cells: Iterable[tuple[str, str]], source: str, insist: bool) -> dict[str, str]:
        """The split that each of these texts means, given with where it stands.

        :param insist: refuse a text that means none. Only training needs splits.
        """
        if self._ignores_splits:
            return {text: "" for _, text in cells}
        pairs = [pair.partition("=") for pair in (self.split_values or "").split(",") if pair]
        if not all(folded(meant) in SPLIT_NAMES for _, _, meant in pairs):
            raise PyvilError(f"split_values is '{self.split_values}'; write it as 0=train,1=val")
        names = SPLIT_NAMES | {
            _split_key(own): SPLIT_NAMES[folded(meant)] for own, _, meant in pairs
        }
        places = {text: where for where, text in reversed(list(cells))}
        found = {text: names.get(_split_key(text), "") for text in places}
        if insist and (strange := sorted(text for text in places if text and not found[text])):
            rest = listing(list(map(repr, strange[1:])))
            others = f", and others have {rest}" if strange[1:] else ""
            raise PyvilError(
                f"in {source}, {places[strange[0]]} has the split '{strange[0]}'{others}. Use "
                "train, val or test; say which is which, as with split_values "
                f"'{strange[0]}=train,...'; or ignore the column with split_column none."
            )
        return found

    @property
    def _ignores_splits(self) -> bool:
        return folded(self.split_column or "") == "none"

    def features(self, numeric: Sequence[Any]) -> list[Any]:
        """Those of a table's numeric columns that are features.

        Unless they are named, that leaves out ids, what describes a patient or a file, and any
        few columns beside a numbered series such as ``f0, f1, ...``.
        """
        numeric = [name for name in numeric if folded(name) not in map(folded, self.findings)]
        if given := self.feature_columns:
            patterns = given.split(",") if isinstance(given, str) else given
            found = [[n for n in numeric if fnmatchcase(folded(n), folded(p))] for p in patterns]
            for pattern in (pattern for pattern, names in zip(patterns, found) if not names):
                raise unknown("numeric column", str(pattern), map(str, numeric))
            return [name for name in numeric if any(name in names for names in found)]
        stems = {name: re.sub(r"[0-9]+", "#", folded(name)) for name in numeric}
        lengths = Counter(stems.values())
        series = [name for name in numeric if lengths[stems[name]] >= _SERIES]
        kept = [
            name for name in numeric if lengths[stems[name]] >= _SERIES or not _is_metadata(name)
        ]
        return series if 2 * len(series) > len(kept) else kept

    def _given(self, role: str, header: Sequence[str]) -> list[str]:
        is_ignored = role == "split" and self._ignores_splits
        given = None if is_ignored else getattr(self, f"{role}_column", None)
        if not isinstance(given, str):
            return list(map(str, given or []))
        is_list = role == "label" and folded(given) not in header
        return [name.strip() for name in given.split(",")] if is_list else [given]


UNNAMED = Columns()
KEYWORDS = tuple(field.name for field in fields(Columns) if field.name != "findings")


def take_columns(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove and return those keywords that describe a table."""
    return {name: keywords.pop(name) for name in KEYWORDS if name in keywords}


def folded(name: object) -> str:
    return str(name).strip().casefold()


def _split_key(text: str) -> str:
    return whole_number(folded(text)).replace("-", "_")


def _is_metadata(name: object) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))
    is_id = bool(_ROW_NUMBER.fullmatch(folded(name))) or is_named_as("group", name)
    return is_id or any(_METADATA.fullmatch(folded(word)) for word in words)


def is_named_as(role: str, name: object) -> bool:
    return bool(re.fullmatch(_SYNONYMS.get(role, role), folded(name)))


def looks_like(role: str, names: Sequence[str]) -> str | None:
    """The first of these columns that seems meant for the role."""
    for name in names:
        is_misspelt = difflib.get_close_matches(role, [folded(name)], 1, 0.75)
        if is_misspelt or is_named_as(role, name):
            return name
    return None
