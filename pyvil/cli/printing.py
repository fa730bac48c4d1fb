"""Results as aligned plain text, or as a picture."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size

from pyvil.analysis.screening import AREAS, SHARES, OperatingPoint, describe
from pyvil.analysis.target import all_figures
from pyvil.errors import PyvilError
from pyvil.files import check_output, write_output
from pyvil.progress import say

_Metrics = dict[str, Any]
_PAGE = 100


def print_table(rows: Sequence[Sequence[Any]], text_columns: int = 1) -> None:
    """No terminal width wraps or cuts it."""
    cells = [[re.sub(r"[\x00-\x1f\x7f]", "?", str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]
    for row in cells:
        padded = [
            set_cell_size(cell, width)
            if index < text_columns
            else " " * (width - cell_len(cell)) + cell
            for index, (cell, width) in enumerate(zip(row, widths))
        ]
        print("  ".join(padded).rstrip())


def in_turn(run: Any) -> Iterator[Any]:
    """The run; or the run of each finding, once its name is printed."""
    for name, each in run.questions.items():
        if name:
            print(f"\n{name}:")
        yield each


def print_folded(rows: Sequence[Sequence[Any]], text_columns: int) -> None:
    """A wide table as several that fit the page, each with the same first columns."""
    widths = [2 + max(cell_len(str(cell)) for cell in column) for column in zip(*rows)]
    start, room = text_columns, _PAGE + 2 - sum(widths[:text_columns])
    while start < len(widths):
        end = start + max(1, sum(total <= room for total in accumulate(widths[start:])))
        print_table([[*row[:text_columns], *row[start:end]] for row in rows], text_columns)
        if (start := end) < len(widths):
            print()


def print_metrics(domains: dict[str, _Metrics], by_class: bool = False) -> None:
    """A run of two classes, or with a positive one, leads with that class's screening figures."""
    domains = dict(sorted(domains.items(), key=lambda item: item[1]["role"] != "held-out"))
    point, lead = _point_of(next(iter(domains.values())))
    by_class |= "findings" in next(iter(domains.values()))  # All the rest are their means.
    if lead is not None:
        print_classes(
            ["domain", "class"], {(n, lead): m["classes"][lead] for n, m in domains.items()}
        )
        print(f"{point}\n")
    columns = {"accuracy": "{:.1%}", "nll": "{:.3f}", "ece": "{:.1%}", "brier": "{:.3f}"}
    if all("set_coverage" in metrics for metrics in domains.values()):
        columns |= {"set_coverage": "{:.1%}", "set_size": "{:.2f}", "referred": "{:.1%}"}
        columns |= {"error_when_kept": "{:.1%}"}
    own = [name for name in all_figures() if all(name in each for each in domains.values())]
    rows = [["domain", "role", "n", *own, "accuracy", "95% interval", *list(columns)[1:]]]
    for name, metrics in domains.items():
        accuracy, *rest = (
            "-" if metrics[c] is None else f.format(metrics[c]) for c, f in columns.items()
        )
        interval = "{:.1%} to {:.1%}".format(*metrics["intervals"]["accuracy"])
        figures = [describe(metrics, each) for each in own]
        rows.append([name, metrics["role"], metrics["n"], *figures, accuracy, interval, *rest])
    print_table(rows, text_columns=2)
    if by_class and (lead is None or len(metrics["classes"]) > 2):
        shown = {n: m for n, m in domains.items() if m["role"] != "source"} or domains
        print()
        print_classes(
            ["domain", "class"],
            {(n, name): row for n, m in shown.items() for name, row in m["classes"].items()},
        )
        own = next(iter(shown.values())).get("findings", {})
        points = {name: _point_of(each)[0] for name, each in own.items()}
        print(
            *[f"{name}: {p}" for name, p in points.items() if p.decides] or [str(point)], sep="\n"
        )


def print_classes(keys: list[str], rows: dict[tuple[str, ...], _Metrics]) -> None:
    """Each class against the rest, with 95% intervals."""
    names = (*SHARES[:2], *AREAS, *SHARES[2:])
    cells = [
        [*key, row["n"], *(describe(row, name) for name in names)] for key, row in rows.items()
    ]
    print_folded([[*keys, "n", *names], *cells], text_columns=len(keys))


def print_subgroups(keys: list[str], found: dict[tuple[str, ...], dict[str, Any]]) -> None:
    """A table for each column; ``found`` has the ``subgroups`` under each value of ``keys``."""
    for column in next(iter(found.values())):
        parts = {(*key, n): m for key, each in found.items() for n, m in each[column].items()}
        lead = _point_of(next(iter(parts.values())))[1]
        names = ["auroc", *SHARES[: 0 if lead is None else 2]]
        rows = [[*keys, column, "n", "accuracy", *names]]
        for key, metrics in parts.items():
            screening = metrics if lead is None else metrics["classes"][lead]
            figures = [describe(screening, name) for name in names]
            rows.append([*key, metrics["n"], describe(metrics, "accuracy"), *figures])
        print()
        print_folded(rows, text_columns=len(keys) + 1)


def print_comparison(found: dict[str, Any], first: str, second: str) -> None:
    rows = [["", first, second, "difference", "95% interval"]]
    for name, form in {"accuracy": ".1%", "nll": ".3f", "auroc": ".3f"}.items():
        each, signed = found[name], f"+{form}"
        cells = [
            "not defined" if each[key] is None else format(each[key], own)
            for key, own in [("first", form), ("second", form), ("difference", signed)]
        ]
        has_ends = each["low"] is not None
        ends = f"{each['low']:{signed}} to {each['high']:{signed}}" if has_ends else "not defined"
        rows.append([name, *cells, ends])
    print_table(rows)
    whose = f", from {found['groups']:,} patients or groups" if found["groups"] < found["n"] else ""
    print(f"\nOn {found['n']:,} labels that neither run has used{whose}. {found['sentence']}")


def check_png(flag: str, path: str | Path) -> None:
    if Path(path).suffix.lower() != ".png":
        raise PyvilError(f"{flag} takes the name of a .png file, not '{path}'")
    check_output(path)


def write_png(path: str | Path, ax: Any) -> None:
    """The whole figure that holds these axes."""
    import matplotlib.pyplot as plt

    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # What is printed has the names.
        ax.figure.savefig(content, format="png", dpi=150)
    plt.close(ax.figure)
    write_output(path, content.getvalue())
    say(f"Wrote {path}")


def _point_of(metrics: _Metrics) -> tuple[OperatingPoint, str | None]:
    point = OperatingPoint(metrics["positive"], metrics["threshold"])
    return point, None if "findings" in metrics else point.leading_class(list(metrics["classes"]))
