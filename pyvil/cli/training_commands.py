"""``pyvil demo``, ``train`` and ``refine``."""

import csv
from pathlib import Path
from typing import Any

import pyvil
from pyvil.cli.common import (
    Action,
    Parser,
    add_data,
    add_out,
    add_settings,
    take_data,
)
from pyvil.cli.printing import print_metrics, print_table
from pyvil.methods.base import METHODS
from pyvil.progress import say
from pyvil.settings import FIXED
from pyvil.training.config import DEFAULT_METHOD


def demo(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument("--out", metavar="DIR", default="pyvil-demo", help="default: pyvil-demo")
    parser.add_argument("--overwrite", action="store_true", help="replace the runs in that folder")

    def action(out: str, **options: Any) -> None:
        rows = [["method", "held out", "accuracy", "nll", "ece"]]
        for method, run in pyvil.run_demo(out, **options).items():
            for angle in run.holdout:
                m = run.predictions[angle].metrics()
                scores = [f"{m['accuracy']:.1%}", f"{m['nll']:.3f}", f"{m['ece']:.1%}"]
                rows.append([method.upper(), f"{angle} degrees", *scores])
        print_table(rows, text_columns=2)
        print("\nVIL at a new site, whose scanner fades the digits. Is it 80% accurate there?")
        steps = csv.DictReader(Path(out, "site.csv").read_text().splitlines())
        rows = [[s["given"], s["verdict"], f"{float(s['accuracy']):.1%}"] for s in steps]
        print_table([["the site gives", "check says", "accuracy"], *rows], text_columns=2)
        say(f"\nSaved in {out}. Open label.html, why.html and vil/report.html there.")

    return action


def train(parser: Parser, argv: list[str]) -> Action:
    add_data(parser)
    add_out(parser, "RUN")
    _add_holdout(parser)
    parser.add_argument(
        "--method",
        metavar="M",
        help=f"{', '.join(METHODS)}, ptg-shrink, or a chain such as vil+ptg "
        f"(default: {DEFAULT_METHOD})",
    )
    parser.usage = "%(prog)s DATA --out RUN [--holdout DOMAIN] [options]"
    add_settings(parser, argv)
    return lambda **arguments: _show(pyvil.train(take_data(arguments), **arguments))


def refine(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument("run", metavar="RUN", help="the trained run, which is left as it is")
    add_out(parser, "RUN2")
    parser.add_argument(
        "--method",
        metavar="M",
        help="ptg (the default), ptg-lite, ptg-shrink, laplace, bayesian, or a control: continue, "
        "ptg-lite-nodrop",
    )
    add_data(parser, "--data")
    _add_holdout(parser)
    parser.add_argument("--steps", metavar="N", help="iterations (default: 50)")
    add_settings(parser, argv, skip=[*FIXED, "preset", "steps"])

    def action(run: str, **arguments: Any) -> None:
        _show(pyvil.refine(run, take_data(arguments), **arguments))

    return action


def _add_holdout(parser: Parser) -> None:
    parser.add_argument(
        "--holdout",
        metavar="DOMAIN",
        action="append",
        help="a domain to score but never train on; repeatable",
    )


def _show(run: "pyvil.Run | pyvil.Panel") -> None:
    if any(each.record.scored for each in run.questions.values()):
        print_metrics(run.evaluate()["domains"])
    else:
        print("The run has been fitted to every image, so none is left to score it on.")
    for name, each in run.questions.items():
        if each.forecast:
            print(f"\nForecast for {name and f'{name} at '}a new site. {each.forecast}")
    if count := sum(len(r.record.chain.latest("doubts") or ()) for r in run.questions.values()):
        say(f"{count} source labels look doubtful: `pyvil report` lists them.")
    say(f"Saved in {run.path}")
