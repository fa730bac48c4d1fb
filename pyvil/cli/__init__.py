"""The command line: argument parsing and printing, over the public functions."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from pyvil.errors import PyvilError, PyvilWarning
from pyvil.version import __version__

__all__ = ["main"]

#: Each command's module and summary. Only the chosen one is imported, which keeps --help instant.
_COMMANDS = {
    "demo": ("learning", "Compare ERM and VIL on rotated digits, offline, in about a minute"),
    "data": ("datasets", "Count images by domain and class, and find what is wrong with them"),
    "train": ("learning", "Train on every domain but the held-out one, then score that one"),
    "refine": ("learning", "Refine a trained run with PTG or PTG-Lite"),
    "evaluate": ("using", "Show a run's metrics by domain"),
    "predict": ("using", "Score image files and folders, as CSV"),
    "calibrate": ("using", "Fit a temperature, prediction sets and a referral threshold"),
    "report": ("using", "Write report.html for a run or a sweep"),
    "export": ("using", "Write an ONNX model that runs without Pyro or torch"),
    "sweep": ("sweeping", "Compare methods, holding out each domain in turn"),
    "table": ("sweeping", "Print a sweep's results table"),
    "download": ("datasets", "Fetch and lay out a benchmark"),
    "cache": ("datasets", "Show or clear the cache of features and decoded images"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise PyvilError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a user's mistake, 1 for a partial result."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # File names come out as they went in.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    with warnings.catch_warnings():
        warnings.simplefilter("always", PyvilWarning)
        warnings.showwarning = _show_warning
        try:
            return _dispatch(argv)
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (PyvilError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("\nInterrupted. The same command resumes any training.", file=sys.stderr)
            return 130


def _dispatch(argv: list[str]) -> int:
    parser = _Parser(
        prog="pyvil",
        description="Image classifiers that hold up in an unseen domain and say how sure they are.",
    )
    parser.add_argument("--version", action="version", version=f"pyvil {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary}.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        if argv[:1] == [name]:
            action = getattr(import_module(f"pyvil.cli.{module}"), name)(command, argv)
            command.add_argument("--quiet", action="store_true", help="show no progress")
    arguments = vars(parser.parse_args(argv))
    if arguments.pop("command") is None:
        parser.print_help()
        return 0

    from pyvil.progress import quiet

    with quiet(arguments.pop("quiet", False)):
        return action(**arguments) or 0


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
