"""``pyvil evaluate``, ``predict``, ``calibrate``, ``report`` and ``export``."""

import json
import sys
from pathlib import Path
from typing import Any

import pyvil
from pyvil.cli.common import Action, Parser, add_data, add_out, print_metrics, take_data
from pyvil.files import check_output, to_csv, write_bytes
from pyvil.progress import say


def evaluate(parser: Parser, argv: list[str]) -> Action:
    _add_run(parser)
    add_data(parser, nargs="?")
    parser.epilog = "Without DATA, the metrics come from the predictions saved with the run."
    parser.add_argument("--domain", metavar="NAME", help="only this domain")
    _add_skip_unreadable(parser)
    parser.add_argument("--json", action="store_true", help="all metrics, as JSON")
    parser.add_argument("--predictions", metavar="FILE.csv", help="also write a row per image")

    def action(**arguments: Any) -> None:
        options = {n: arguments[n] for n in ("domain", "skip_unreadable") if n in arguments}
        source, run, data = arguments.get("data", ""), _take_run(arguments), take_data(arguments)
        if "predictions" in arguments:
            paths = [] if data is None else list(data.table["path"])
            check_output(arguments["predictions"], [source, *paths, *run.provenance.files()])
        prediction = run.score(data, **options)
        result = prediction.evaluate()
        if "predictions" in arguments:
            _write_csv(prediction, arguments["predictions"])
        if "json" in arguments:
            print(json.dumps(result, indent=2))
        else:
            print_metrics(result["domains"])

    return action


def predict(parser: Parser, argv: list[str]) -> Action:
    _add_run(parser)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="image files and folders")
    parser.add_argument("--out", metavar="FILE.csv", help="default: stdout")
    _add_draws(parser)
    parser.epilog = "If some files cannot be read, the rest are scored and the exit status is 1."

    def action(paths: list[str], out: str | None = None, **arguments: Any) -> int:
        run = _take_run(arguments)
        if out is not None:
            check_output(out, [*paths, *run.provenance.files()])
        prediction = run.predict(paths, **arguments)
        _write_csv(prediction, out)
        return 1 if prediction.skipped else 0

    return action


def calibrate(parser: Parser, argv: list[str]) -> Action:
    _add_run(parser)
    add_data(parser, nargs="?")
    add_out(parser, "RUN2")
    _add_skip_unreadable(parser)
    parser.add_argument(
        "--on",
        choices=["validation", "domains", "site"],
        help="source validation images, source domains held out in turn, or labelled images of a "
        "new site (default: site if DATA has one, or else what training used)",
    )
    parser.add_argument("--domain", metavar="NAME", help="take this domain as the new site")
    parser.add_argument("--images", metavar="N", type=int, help="use only N of the site's images")
    parser.add_argument("--seed", metavar="N", type=int, help="which ones (default: 0)")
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
        help="error rate of images not referred (default: 0.05)",
    )

    def action(**arguments: Any) -> None:
        run = pyvil.calibrate(_take_run(arguments), take_data(arguments), **arguments)
        fitted = run.calibration
        print(
            f"Temperature {fitted.temperature:.3f}. Sets hold classes of probability "
            f"{fitted.set_threshold:.3f} or more. Confidence below {fitted.referral_threshold:.3f} "
            "is referred.\n"
        )
        print_metrics(run.evaluate()["domains"])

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
    return lambda **arguments: print(pyvil.export(**arguments))


def _add_run(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--device", metavar="D", help="cpu, cuda, ... (default: auto)")


def _take_run(arguments: dict[str, Any]) -> "pyvil.Run":
    return pyvil.load(arguments.pop("run"), device=arguments.pop("device", "auto"))


def _add_skip_unreadable(parser: Parser) -> None:
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out such images")


def _add_draws(parser: Parser) -> None:
    parser.add_argument(
        "--draws", metavar="N", type=int, help="posterior draws; 0 is the mean (default: the run's)"
    )


def _write_csv(prediction: "pyvil.Prediction", out: str | None) -> None:
    text = to_csv(prediction.to_frame(), "%.8g")
    if out is None:
        sys.stdout.write(text)
    else:
        write_bytes(Path(out), text.encode(errors="surrogateescape"))
        say(f"Wrote {len(prediction):,} rows to {out}")
