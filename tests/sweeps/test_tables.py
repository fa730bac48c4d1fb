"""Selection and table statistics, on cases small enough to work out by hand."""

import shutil
import subprocess

import pandas as pd
import pytest

from pyvil.sweeps import tables
from pyvil.sweeps.selection import select


def row(trial, accuracy, val=0.0, on="", seed=0, variant="m", domain="t", nll=1.0):
    return {
        "variant": variant,
        "holdout": domain,
        "seed": seed,
        "trial": trial,
        "validates_on": on,
        "domain": on or domain,
        "accuracy": accuracy,
        "nll": nll,
        "val_accuracy": val,
        "val_nll": nll,
    }


SCORES = pd.DataFrame(
    [
        row(0, 0.5, val=0.9),
        row(0, 0.9, on="a"),
        row(0, 0.1, on="b"),
        row(1, 0.6, val=0.8),
        row(1, 0.6, on="a"),
        row(1, 0.6, on="b"),
        row(2, 0.7, val=0.7),
        row(2, 0.99, on="a"),  # Its other fold is missing.
    ]
)


@pytest.mark.parametrize(
    ("selection", "accuracy"), [("validation", 0.5), ("leave-one-domain-out", 0.6), ("oracle", 0.7)]
)
def test_each_selection_picks_its_own_trial(selection, accuracy):
    assert select(SCORES, selection)["accuracy"].tolist() == [accuracy]


def test_each_seed_chooses_for_itself_and_nll_breaks_ties():
    scores = pd.DataFrame(
        [
            row(0, 0.1, 0.9),
            row(1, 0.2, 0.8),
            row(0, 0.3, 0.9, seed=1),
            row(1, 0.4, 0.9, seed=1, nll=0.5),
        ]
    )
    assert select(scores, "validation")["accuracy"].tolist() == [0.1, 0.4]


def test_means_errors_the_worst_domain_and_paired_differences():
    figures = {
        "erm": [(0.5, 0.7), (0.7, 0.9), (0.6, 0.6)],
        "vil": [(0.6, 0.8), (0.8, 1.0), (0.7, None)],
    }
    selected = pd.DataFrame(
        [
            row(0, value, seed=seed, variant=variant, domain=domain)
            for variant, seeds in figures.items()
            for seed, values in enumerate(seeds)
            for domain, value in zip("ab", values)
            if value
        ]
    )
    assert tables.cells(
        tables.summarize(selected, ["erm", "vil"], ["a", "b"], "accuracy", "erm")
    ) == [
        ["Method", "a", "b", "Average", "Worst", "vs erm", "n"],
        ["erm", "60.0 ± 5.8", "73.3 ± 8.8", "66.7 ± 6.7", "60.0 ± 5.8", "–", "3"],
        [
            "vil",
            "70.0 ± 5.8",
            "90.0 ± 10.0 (n=2)",
            "80.0 ± 10.0 (n=2)",
            "70.0 ± 10.0 (n=2)",
            "+10.0 ± 0.0 (n=2)",
            "3",
        ],
    ]


NAMES = ["a_b & c % $ # {x}", "[x] *y", r"\input{/none} ~^ <|>", "é 犬 λ ½ Ð", "a|b\nc"]
TABLE = [("T_1 (%)", [["Method", *NAMES], *([name, *["1.0 ± 0.1"] * 5] for name in NAMES)])]


def test_latex_compiles_whatever_the_names(tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    (tmp_path / "t.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{tables.latex(TABLE, NAMES)}\end{{document}}"
    )
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "t.tex"],
        cwd=tmp_path,
        capture_output=True,
    )
    assert result.returncode == 0, result.stdout[-800:]


@pytest.mark.parametrize("domains", [["0", "90"], ["art_painting", "cartoon", "photo", "sketch"]])
def test_latex_fits_the_page(tmp_path, domains):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    header = ["Method", *domains, "Average", "Worst", "vs erm", "n"]
    cells = ["erm+ptg-lite", *["88.8 ± 1.0"] * (len(domains) + 2), "+2.8 ± 0.4", "3"]
    table = tables.latex([("Accuracy", [header, cells])], [])
    (tmp_path / "t.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{table}\end{{document}}"
    )
    log = subprocess.check_output(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, text=True)
    assert "Overfull" not in log


def test_markdown_keeps_names_as_text():
    from markdown_it import MarkdownIt

    tokens = MarkdownIt().enable("table").parse(tables.markdown(TABLE, []))
    header = [token for token in tokens if token.type == "inline"][2:7]
    assert [[child.content for child in cell.children] for cell in header] == [
        [" ".join(name.split())] for name in NAMES
    ]
