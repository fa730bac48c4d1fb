"""What can be wrong with a label: a slip of the hand, or several classes in one cell."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable

from pyvil.data.indexing.index import whole_number
from pyvil.files import spreadsheet_text

_SEVERAL = "pyvil takes one label an image, unless --findings names those that may come together"


def as_class(label: str, classes: Iterable[str]) -> str:
    """As the model spells it. A table with blank labels turns 1 into 1.0."""
    name = unicodedata.normalize("NFC", label)
    spellings = {spreadsheet_text(each): each for each in classes}
    spellings |= {whole_number(each): each for each in classes}
    return spellings.get(whole_number(name), name)


def near_class(name: str, classes: Iterable[str]) -> str | None:
    """The class of which ``name`` looks like a misspelling."""
    folded = {each.casefold(): each for each in classes}
    # Names that differ in a number, such as grade 3 and grade 4, differ on purpose.
    digits = list(filter(str.isdigit, name))
    alike = [each for each in folded if list(filter(str.isdigit, each)) == digits]
    nearest = difflib.get_close_matches(name.casefold(), alike, 1, 0.8)
    return folded[nearest[0]] if nearest else None


def label_faults(labels: Collection[str], classes: Collection[str] | None) -> dict[str, str]:
    """What is wrong with each of these distinct labels. Another class outright is no fault."""
    faults, names = {}, {*labels, *(classes or ())}
    for label in filter(None, labels):
        if classes is not None and as_class(label, classes) in classes:
            continue
        if re.search(r"[\x00-\x08\x0e-\x1f]", label):
            faults[label] = f"the label {label!r} holds a control character"
        elif _names_several(label, names):
            faults[label] = f"'{label}' names several classes: {_SEVERAL}"
        elif classes is not None and (near := near_class(label, classes)):
            faults[label] = f"unknown class '{label}'. Did you mean '{near}'?"
        elif classes is not None and not any(map(str.isalnum, label)):
            faults[label] = f"'{label}' is no class. Leave the label blank if it is unknown."
    return faults


def _names_several(label: str, names: Collection[str]) -> bool:
    if re.search(r"""\[\s*(["']).+\1\s*,\s*["'].+\]""", label):  # A list, as JSON or Python has it.
        return True
    if len(parts := _parts(label, "[|;,+/&]")) < 2:
        return False
    others = [name for name in names if name != label]
    # One class may well be called 'carcinoma, ductal', but hardly 'Mass|Edema'.
    if len(strict := _parts(label, "[|;]")) > 1 and any(strict & _parts(n, "[|;]") for n in others):
        return True
    return parts <= set(others) or any(parts == _parts(name, "[|;,+/&]") for name in others)


def _parts(label: str, separators: str) -> set[str]:
    return {part.strip() for part in re.split(separators, label)} - {""}
