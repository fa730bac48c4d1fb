"""Results tables: the statistics, and their Markdown, LaTeX and CSV."""

import re
import unicodedata
from collections.abc import Sequence

import pandas as pd

from pyvil.analysis.target import all_figures
from pyvil.data.indexing.index import natural_order

#: Each metric's title, the factor that it is shown at, and its decimals.
METRICS = {
    "accuracy": ("Accuracy (%)", 100, 1),
    "nll": ("NLL", 1, 3),
    "ece": ("ECE (%)", 100, 1),
    "brier": ("Brier score", 1, 3),
    "balanced_accuracy": ("Balanced accuracy (%)", 100, 1),
    "auroc": ("AUROC", 1, 3),
    "auprc": ("AUPRC", 1, 3),
    "sensitivity": ("Sensitivity (%)", 100, 1),
    "specificity": ("Specificity (%)", 100, 1),
    "ppv": ("PPV (%)", 100, 1),
    "npv": ("NPV (%)", 100, 1),
}
DEFAULT_METRICS = ("accuracy", "nll", "ece")
#: What comes before those, where there are two classes or one is named.
SCREENING_METRICS = ("auroc", "sensitivity", "specificity")
_LOSSES = ("nll", "ece", "brier", "mae")


def metrics() -> dict[str, tuple[str, int, int]]:
    """:data:`METRICS`, and those that only some targets have."""
    return METRICS | {name: (title, 1, 3) for name, title in all_figures().items()}


def summarize(
    selected: pd.DataFrame,
    variants: Sequence[str],
    domains: Sequence[str],
    metric: str,
    baseline: str | None,
) -> pd.DataFrame:
    """A row per variant and column of the table, with the mean, standard error and n over seeds.

    The average, the worst domain and the difference from the baseline are taken seed by seed, and
    only from seeds that have every domain.
    """
    domains = natural_order(domains)

    def by_seed(variant: str) -> pd.DataFrame:
        rows = selected[selected["variant"] == variant]
        table = rows.astype({metric: float}).pivot_table(
            index="seed", columns="domain", values=metric
        )
        return table.reindex(columns=domains).astype(float)

    rows = []
    for variant in variants:
        table = by_seed(variant)
        complete = table.dropna()
        worst = complete.max(axis=1) if metric in _LOSSES else complete.min(axis=1)
        columns = [("domain", domain, table[domain]) for domain in domains]
        columns += [("summary", "Average", complete.mean(axis=1)), ("summary", "Worst", worst)]
        if baseline is not None:
            gain = complete.mean(axis=1) - by_seed(baseline).dropna().mean(axis=1)
            columns.append(("summary", f"vs {baseline}", gain[:0] if variant == baseline else gain))
        for kind, column, values in columns:
            statistics = {"mean": values.mean(), "se": values.sem(), "n": values.count()}
            rows.append(
                {"metric": metric, "method": variant, "kind": kind, "column": column} | statistics
            )
    return pd.DataFrame(rows)


def cells(summary: pd.DataFrame) -> list[list[str]]:
    """One metric's table as text, header first. A cell with fewer seeds than its row says so."""
    _, factor, decimals = metrics()[summary["metric"].iloc[0]]
    table = []
    for method, row in summary.groupby("method", sort=False):
        most, texts = row["n"].max(), []
        for cell in row.itertuples():
            sign = "+" if cell.kind == "summary" and cell.column.startswith("vs ") else ""
            text = f"{cell.mean * factor:{sign}z.{decimals}f}" if cell.n else "–"
            text += f" ± {cell.se * factor:.{decimals}f}" if cell.n > 1 else ""
            texts.append(text + (f" (n={cell.n})" if 0 < cell.n < most else ""))
        table.append([method, *texts, str(most)])
    return [["Method", *row["column"], "n"], *table]


def markdown(tables: Sequence[tuple[str, list[list[str]]]], notes: Sequence[str]) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word is no markup.
        return re.sub(r"[\\`*\[\]<>|&$~]|(?<!\w)_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))

    blocks = []
    for title, rows in tables:
        rows = [[escape(cell) for cell in row] for row in rows]
        widths = [max(3, *map(len, column)) for column in zip(*rows)]
        lines = [[r[0].ljust(widths[0]), *map(str.rjust, r[1:], widths[1:])] for r in rows]
        lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        blocks += [f"**{escape(title)}**", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join([*blocks, *map(escape, notes)]) + "\n"


def latex(tables: Sequence[tuple[str, list[list[str]]]], notes: Sequence[str]) -> str:
    """Needs no package, and compiles with pdfLaTeX."""
    lines = []
    for title, (header, *rows) in tables:
        # The braces keep a name such as [a] or *b from being read as an argument of \\.
        body = ["{}" + " & ".join(map(_latex_text, row)) + r" \\" for row in [header, *rows]]
        lines += [r"\begin{table}[ht]", r"\centering"]
        lines += [rf"\caption{{{_latex_text(' '.join([f'{title}.', *notes]))}}}", r"\smallskip"]
        lines += [_size_to_fit([header, *rows]) + r"\setlength{\tabcolsep}{3pt}"]
        lines += [
            rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
            r"\hline",
            body[0],
            r"\hline",
        ]
        lines += [*body[1:], r"\hline", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def _size_to_fit(rows: list[list[str]]) -> str:
    """The largest type in which the table fits the line of a plain article."""
    characters = sum(max(map(len, column)) + 1 for column in zip(*rows))
    sizes = {r"\small": 76, r"\footnotesize": 82, r"\scriptsize": 88}
    return next((size for size, most in sizes.items() if characters <= most), r"\tiny")


_GREEK = {char: unicodedata.name(char).split()[-1].lower() for char in "αβγδεμπρσφψ"} | {
    "λ": "lambda"
}
_LATEX = (
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"$\\{name}$" for char, name in _GREEK.items()}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "–": "--", "°": r"$^\circ$"}
)


def _latex_text(text: str) -> str:
    def escape(char: str) -> str:
        is_latin = " " <= char <= "~" or ("À" <= char <= "ÿ" and char not in "ÐÞðþ")
        # pdfLaTeX stops at a character that its fonts lack, so those appear as code points.
        return _LATEX.get(char, char if is_latin else f"[U+{ord(char):04X}]")

    return "".join(map(escape, " ".join(text.split())))
