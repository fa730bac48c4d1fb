"""``pyvil explain``, ``serve`` and ``monitor``."""

import json
from typing import Any

import pyvil
from pyvil.cli.common import Action, Parser, add_columns, take_tables
from pyvil.cli.printing import check_png, print_table, write_png
from pyvil.cli.run_commands import add_run, add_skip_unreadable
from pyvil.errors import PyvilError
from pyvil.files import check_output
from pyvil.progress import say


def explain(parser: Parser, argv: list[str]) -> Action:
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="image files and folders")
    parser.add_argument("--out", metavar="FILE.html", required=True, help="the page to write")
    parser.add_argument(
        "--target", metavar="CLASS", help="the class to explain (default: the predicted one)"
    )
    parser.add_argument(
        "--similar", metavar="N", type=int, help="labelled images to show for each (default: 4)"
    )
    parser.add_argument(
        "--data",
        metavar="DATA_OR_SITE",
        action="append",
        help="where to find those; repeatable (default: the run's sources)",
    )
    add_columns(parser)
    parser.epilog = "If some files cannot be read, the rest are shown and the exit status is 1."

    def action(run: str, paths: list[str], out: str, **arguments: Any) -> int:
        if not out.lower().endswith(".html"):
            raise PyvilError(f"--out takes the name of an .html file, not '{out}'")
        check_output(out, paths)
        files = take_tables([*paths, *arguments.pop("data", [])], arguments)
        explanation = pyvil.explain(
            run, files[: len(paths)], data=files[len(paths) :] or None, **arguments
        )
        print(pyvil.report(explanation, out))
        return 1 if explanation.prediction.skipped else 0

    return action


def serve(parser: Parser, argv: list[str]) -> Action:
    add_run(parser)
    parser.add_argument(
        "--host", metavar="H", help="default: 127.0.0.1, which is this machine only"
    )
    parser.add_argument("--port", metavar="N", type=int, help="default: 8000")
    parser.add_argument(
        "--token",
        metavar="SECRET",
        help="what requests must give (default: $PYVIL_TOKEN, which other users cannot see)",
    )
    parser.add_argument(
        "--max-upload", metavar="MB", type=float, help="the size of a request (default: 50)"
    )
    parser.add_argument("--root-path", metavar="/PREFIX", help="under which a proxy offers it")
    parser.add_argument("--log", metavar="DIR", help="keep what `monitor` needs, and no image")
    parser.epilog = "Then: curl -F image=@cell.png http://127.0.0.1:8000/predict"
    return pyvil.serve


def monitor(parser: Parser, argv: list[str]) -> Action:
    add_run(parser)
    parser.add_argument(
        "batches", metavar="BATCH", nargs="+", help="folders, CSVs or logs, the earliest first"
    )
    parser.add_argument(
        "--baseline", metavar="SITE", help="default: the site that the run was adapted to"
    )
    parser.add_argument("--plot", metavar="FILE.png", help="draw the batches over time")
    parser.add_argument(
        "--sheet", metavar="FILE.png", help="draw the images of any new class or frozen frames"
    )
    parser.add_argument("--json", action="store_true", help="all figures, as JSON")
    add_columns(parser)
    add_skip_unreadable(parser)
    parser.epilog = "Pass all batches so far each time. The exit status is 1 if any shows a change."

    def action(run: str, batches: list[str], plot: str | None = None, **arguments: Any) -> int:
        as_json, sheet = arguments.pop("json", False), arguments.pop("sheet", None)
        for flag, path in [("--plot", plot), ("--sheet", sheet)]:
            if path is not None:
                check_png(flag, path)
        baseline = [arguments.pop("baseline")] if "baseline" in arguments else []
        files = take_tables([*batches, *baseline], arguments)
        drift = pyvil.monitor(
            run, *files[: len(batches)], baseline=files[-1] if baseline else None, **arguments
        )
        if as_json:
            print(json.dumps(drift.to_dict(), indent=2))
        else:
            rows = [
                [name, b.change, b.images, b.independent] for name, b in zip(batches, drift.batches)
            ]
            print_table([["batch", "change", "images", "independent"], *rows], text_columns=2)
            print(f"\n{drift}")
        if plot is not None:
            import matplotlib.pyplot as plt

            _, (upper, lower) = plt.subplots(2, figsize=(8, 5.6), layout="constrained")
            pyvil.plots.image_drift(drift, upper)
            write_png(plot, pyvil.plots.mix_drift(drift, lower))
        if sheet is not None:
            try:
                write_png(sheet, pyvil.plots.suspects(drift))
            except PyvilError as error:  # The exit status is the alarm's.
                say(f"There is no sheet: {error}")
        return 1 if drift.alarm else 0

    return action
