"""``pyvil evaluate``, ``predict``, ``calibrate``, ``compare``, ``report`` and ``export``."""

import argparse
import json
import sys
from contextlib import suppress
from typing import Any

import pandas as pd

import pyvil
from pyvil.cli.common import (
    Action,
    Parser,
    add_by_group,
    add_columns,
    add_data,
    add_new_patients,
    add_operating_point,
    add_out,
    add_requirements,
    add_subgroups,
    take_data,
    take_tables,
)
from pyvil.cli.printing import (
    in_turn,
    print_comparison,
    print_metrics,
    print_subgroups,
    print_table,
)
from pyvil.errors import PyvilError, counted, warn
from pyvil.files import check_output, to_csv, write_output
from pyvil.progress import say


def evaluate(parser: Parser, argv: list[str]) -> Action:
    add_run(parser)
    _add_data_or_site(parser)
    parser.epilog = "Without DATA, the metrics come from the predictions saved with the run."
    parser.add_argument("--domain", metavar="NAME", help="only this domain")
    add_skip_unreadable(parser)
    parser.add_argument("--json", action="store_true", help="all metrics, as JSON")
    add_operating_point(parser)
    add_subgroups(parser)
    add_by_group(parser, "also metrics by patient, and a row for each")
    parser.add_argument("--predictions", metavar="FILE.csv", help="also write a row per image")

    def action(**arguments: Any) -> None:
        options = {n: arguments[n] for n in ("domain", "skip_unreadable") if n in arguments}
        view: dict[str, Any] = {
            n: arguments[n] for n in ("positive", "threshold", "by") if n in arguments
        }
        run, data = take_trained(arguments), _take_data_or_site(arguments)
        if "predictions" in arguments:
            check_output(arguments["predictions"], arguments.get("data", []))
        if arguments.keys() & {"by_group", "predictions"}:
            prediction = run.score(data, **options)
            result = prediction.evaluate(**view)
        else:
            result = run.evaluate(data, **options, **view)
        if "by_group" in arguments:
            result |= _by_group(prediction, view)
        if "predictions" in arguments:
            _write_csv(prediction.to_frame(), arguments["predictions"])
        if "json" in arguments:
            print(json.dumps(result, indent=2))
            return
        _print_domains(result["domains"])
        if result.get("by_group"):
            print("\nBy patient, from the mean of their images' probabilities:")
            _print_domains(result["by_group"]["domains"])
        _print_groups(result.get("groups", []))

    return action


def predict(parser: Parser, argv: list[str]) -> Action:
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="image files and folders")
    parser.add_argument("--out", metavar="FILE.csv", help="default: stdout")
    add_by_group(parser, "a row for each patient: a call, and the share of each class")
    parser.add_argument(
        "--by-folder", action="store_true", help="the same, with a folder for each patient"
    )
    _add_draws(parser)
    add_columns(parser)
    parser.epilog = "If some files cannot be read, the rest are scored and the exit status is 1."

    def action(
        paths: list[str],
        out: str | None = None,
        by_group: bool = False,
        by_folder: bool = False,
        **arguments: Any,
    ) -> int:
        run = take_trained(arguments)
        if out is not None:
            check_output(out, paths)
        prediction = run.predict(take_tables(paths, arguments), **arguments)
        if by_group or by_folder:
            grouped = prediction.grouped_by("folder") if by_folder else prediction
            _write_csv(grouped.to_group_frame(), out)
            if any(each.calibration.errors is None for each in run.questions.values()):
                say(
                    "No labels show the run's errors at this site, so the shares have wide "
                    "intervals. `pyvil calibrate` with a random sample of labels narrows them."
                )
        else:
            _write_csv(prediction.to_frame(), out)
        return 1 if prediction.skipped else 0

    return action


def calibrate(parser: Parser, argv: list[str]) -> Action:
    add_run(parser)
    _add_data_or_site(parser)
    add_out(parser, "RUN2")
    add_skip_unreadable(parser)
    parser.add_argument(
        "--on",
        choices=["validation", "domains", "site"],
        help="source validation images, source domains held out in turn, or labelled images of a "
        "new site (default: site if DATA has one, or else what training used)",
    )
    parser.add_argument("--domain", metavar="NAME", help="take this domain as the new site")
    parser.add_argument("--images", metavar="N", type=int, help="use only N of the site's images")
    parser.add_argument("--seed", metavar="N", type=int, help="which ones (default: 0)")
    add_promises(parser)
    add_new_patients(parser)
    parser.add_argument(
        "--refer-all", action="store_true", help="save the run even if it refers every image"
    )

    def action(**arguments: Any) -> None:
        from pyvil.analysis.safeguards import describe_calibration

        data, _ = _take_data_or_site(arguments), arguments.pop("data", None)
        run = pyvil.calibrate(take_trained(arguments), data, **arguments)
        for fitted in (each.calibration for each in in_turn(run)):
            print(*describe_calibration(fitted), sep="\n")
            if fitted.fitted_on == "site" and fitted.accuracy_interval:
                print(
                    f"On the site's {fitted.images:,} labelled images it is {fitted.accuracy:.1%} "
                    "accurate (95% interval {:.1%} to {:.1%}).".format(*fitted.accuracy_interval)
                )
        with suppress(PyvilError):  # No saved prediction may be left.
            domains = run.evaluate()["domains"]
            print()
            print_metrics(domains)
        if run.path:
            say(f"Saved in {run.path}")

    return action


def report(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument("source", metavar="RUN_OR_SWEEP")
    parser.add_argument(
        "site",
        metavar="SITE",
        nargs="*",
        help="labelled images that test a run (default: the domains that it held out)",
    )
    parser.add_argument("--out", metavar="FILE.html", help="default: report.html in that folder")
    parser.add_argument("--intended-use", metavar="TEXT", help="what it is for, in your words")
    add_requirements(parser)
    add_skip_unreadable(parser)
    add_data(parser, "--data")
    parser.epilog = (
        "DATA is only for a run's pictures and columns, and only needed if it has moved."
    )

    def action(source: str, site: list[str] | None = None, **arguments: Any) -> None:
        files = take_tables(site, arguments) if site else None
        print(pyvil.report(source, data=take_data(arguments), site=files, **arguments))

    return action


def compare(parser: Parser, argv: list[str]) -> Action:
    add_run(parser)
    parser.add_argument("second", metavar="RUN2", help="the differences are this minus the first")
    _add_data_or_site(parser)
    parser.add_argument("--domain", metavar="NAME", help="only this domain")
    add_by_group(parser)
    add_skip_unreadable(parser)
    parser.add_argument("--json", action="store_true", help="all figures, as JSON")
    parser.add_argument(
        "--no-worse",
        metavar="X",
        type=float,
        help="exit with 1 unless labels show that RUN2 loses less accuracy than X, such as 0.02",
    )
    parser.epilog = "Without images, the runs are compared on those that both held out."

    def action(run: str, second: str, no_worse: float | None = None, **arguments: Any) -> int:
        from pyvil.analysis.paired import check_margin

        check_margin(no_worse or 0)
        given, as_json = _take_data_or_site(arguments) or [], arguments.pop("json", False)
        arguments.pop("data", None)
        site = given if isinstance(given, list) else [given]
        found = pyvil.compare(run, second, *site, **arguments)
        passes = no_worse is None or found.is_no_worse(no_worse)
        if as_json:
            gate = {} if no_worse is None else {"no_worse": passes}
            print(json.dumps(found.to_dict() | gate, indent=2))
        else:
            print_comparison(found.to_dict(), run, second)
        if no_worse is not None and not as_json:
            show = "show" if passes else "do not show"
            print(f"They {show} that {second} loses less than {100 * no_worse:.4g} points.")
        return 0 if passes else 1

    return action


def export(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", metavar="FILE.onnx", required=True)
    _add_draws(parser)
    parser.add_argument(
        "--safeguards",
        action=argparse.BooleanOptionalAction,
        help="the outputs prediction_set, refer, novelty and embedding (default: if it has them)",
    )
    return lambda **arguments: print(pyvil.export(**arguments))


def add_run(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--device", metavar="D", help="cpu, cuda, ... (default: auto)")


def take_trained(arguments: dict[str, Any]) -> "pyvil.Run | pyvil.Ensemble":
    from pyvil.runs.ensembles import open_any

    return open_any(arguments.pop("run"), arguments.pop("device", "auto"))


def add_promises(parser: Parser) -> None:
    parser.add_argument(
        "--coverage",
        metavar="X",
        type=float,
        help="how often a set should hold the truth (default: 0.9)",
    )
    parser.add_argument(
        "--max-error",
        metavar="X",
        type=float,
        help="error rate of images not referred (default: 0.05, or else the tightest that the "
        "labels support)",
    )
    parser.add_argument(
        "--confidence",
        metavar="X",
        type=float,
        help="how sure it must be that the error and the sensitivity hold (default: 0.9)",
    )
    parser.add_argument(
        "--per-class", action="store_true", help="sets reach their coverage for each class"
    )
    parser.add_argument("--positive", metavar="CLASS", help="for screening, the class to flag")
    parser.add_argument(
        "--sensitivity",
        metavar="X",
        type=float,
        help="the share of it to flag (default: 0.95, or else the most that the labels support)",
    )


def add_skip_unreadable(parser: Parser) -> None:
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out such images")


def _add_data_or_site(parser: Parser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA_OR_SITE",
        nargs="*",
        help="labelled domains as for train; or one site's files, such as a folder "
        "<class>/<image> or a CSV with path and label",
    )
    parser.add_argument("--splits", metavar="DIR", help="a folder of PACS-style split lists")
    add_columns(parser)


def _take_data_or_site(arguments: dict[str, Any]) -> Any:
    files, splits = arguments.get("data", []), arguments.pop("splits", None)
    if files and splits:
        return pyvil.load_data(files[0], splits=splits)
    return take_tables(files, arguments) or None


def _add_draws(parser: Parser) -> None:
    parser.add_argument(
        "--draws", metavar="N", type=int, help="posterior draws; 0 is the mean (default: the run's)"
    )


def _by_group(prediction: "pyvil.Prediction", view: dict[str, Any]) -> dict[str, Any]:
    rows = json.loads(prediction.metrics_by_group().reset_index().to_json(orient="records"))
    try:
        patients = prediction.by_group()
    except PyvilError as error:
        warn(f"the metrics by patient are not defined: {error}")
        return {"by_group": None, "groups": rows}
    return {"by_group": patients.evaluate(**view), "groups": rows}


def _print_domains(domains: dict[str, Any]) -> None:
    print_metrics(domains, by_class=True)
    print_subgroups(["domain"], {(name,): m.get("subgroups", {}) for name, m in domains.items()})


def _print_groups(groups: list[dict[str, Any]]) -> None:
    if rows := [[g["domain"], g["group"], g["n"], f"{g['accuracy']:.1%}"] for g in groups]:
        print()
        print_table([["domain", "group", "n", "accuracy"], *rows], text_columns=2)


def _write_csv(table: pd.DataFrame, out: str | None) -> None:
    text = to_csv(table, "%.8g")
    if out is None:
        sys.stdout.write(text)
    else:
        write_output(out, text.encode(errors="surrogateescape"))
        say(f"Wrote {counted(len(table), 'row')} to {out}")
