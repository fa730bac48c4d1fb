"""``pyvil evaluate``, ``predict``, ``calibrate``, ``report`` and ``export``."""

import json
import sys
from contextlib import suppress
from typing import Any

import pyvil
from pyvil.cli.common import (
    Action,
    Parser,
    add_columns,
    add_data,
    add_out,
    print_metrics,
    print_table,
    take_data,
    take_tables,
)
from pyvil.errors import PyvilError
from pyvil.files import check_output, to_csv, write_output
from pyvil.progress import say


def evaluate(parser: Parser, argv: list[str]) -> Action:
    add_run(parser)
    _add_data_or_site(parser)
    parser.epilog = "Without DATA, the metrics come from the predictions saved with the run."
    parser.add_argument("--domain", metavar="NAME", help="only this domain")
    add_skip_unreadable(parser)
    parser.add_argument("--json", action="store_true", help="all metrics, as JSON")
    parser.add_argument("--by-group", action="store_true", help="also a row per group")
    parser.add_argument("--predictions", metavar="FILE.csv", help="also write a row per image")

    def action(**arguments: Any) -> None:
        options = {n: arguments[n] for n in ("domain", "skip_unreadable") if n in arguments}
        run, data = take_trained(arguments), _take_data_or_site(arguments)
        if "predictions" in arguments:
            check_output(arguments["predictions"], arguments.get("data", []))
        if arguments.keys() & {"by_group", "predictions"}:
            prediction = run.score(data, **options)
            result = prediction.evaluate()
        else:
            result = run.evaluate(data, **options)
        if "by_group" in arguments:
            table = prediction.metrics_by_group().reset_index()
            result["groups"] = json.loads(table.to_json(orient="records"))
        if "predictions" in arguments:
            _write_csv(prediction, arguments["predictions"])
        if "json" in arguments:
            print(json.dumps(result, indent=2))
        else:
            print_metrics(result["domains"])
            _print_groups(result.get("groups", []))

    return action


def predict(parser: Parser, argv: list[str]) -> Action:
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="image files and folders")
    parser.add_argument("--out", metavar="FILE.csv", help="default: stdout")
    _add_draws(parser)
    add_columns(parser)
    parser.epilog = "If some files cannot be read, the rest are scored and the exit status is 1."

    def action(paths: list[str], out: str | None = None, **arguments: Any) -> int:
        run = take_trained(arguments)
        if out is not None:
            check_output(out, paths)
        prediction = run.predict(take_tables(paths, arguments), **arguments)
        _write_csv(prediction, out)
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

    def action(**arguments: Any) -> None:
        from pyvil.analysis.safeguards import describe_calibration

        data, _ = _take_data_or_site(arguments), arguments.pop("data", None)
        run = pyvil.calibrate(take_trained(arguments), data, **arguments)
        fitted = run.calibration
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

    return action


def report(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument("source", metavar="RUN_OR_SWEEP")
    add_data(parser, "--data")
    parser.epilog = "DATA is only for a run's pictures, and only needed if it has moved."
    return lambda source, **arguments: print(pyvil.report(source, data=take_data(arguments)))


def export(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", metavar="FILE.onnx", required=True)
    _add_draws(parser)
    parser.add_argument(
        "--safeguards",
        action="store_true",
        help="add the outputs prediction_set, refer, novelty and embedding",
    )
    return lambda **arguments: print(pyvil.export(**arguments))


def add_run(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--device", metavar="D", help="cpu, cuda, ... (default: auto)")


def take_trained(arguments: dict[str, Any]) -> "pyvil.Run | pyvil.Ensemble":
    from pyvil.runs.ensembles import open_trained

    return open_trained(arguments.pop("run"), arguments.pop("device", "auto"))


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


def _print_groups(groups: list[dict[str, Any]]) -> None:
    if rows := [[g["domain"], g["group"], g["n"], f"{g['accuracy']:.1%}"] for g in groups]:
        print()
        print_table([["domain", "group", "n", "accuracy"], *rows], text_columns=2)


def _write_csv(prediction: "pyvil.Prediction", out: str | None) -> None:
    text = to_csv(prediction.to_frame(), "%.8g")
    if out is None:
        sys.stdout.write(text)
    else:
        write_output(out, text.encode(errors="surrogateescape"))
        say(f"Wrote {len(prediction):,} rows to {out}")
