"""The command line: argument parsing and printing, over the public functions."""

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from pyvil.errors import PyvilError, PyvilWarning
from pyvil.version import __version__

__all__ = ["main"]

#: Each command's module and summary. Only the chosen one is imported, which keeps --help instant.
_JOBS = {
    "start": {
        "demo": ("training", "Train on rotated digits and adapt to a new site, offline"),
        "data": ("data", "Count images by domain and class, and find what is wrong"),
    },
    "train": {
        "train": ("training", "Train on every domain but the held-out one, then score that"),
        "refine": ("training", "Refine a trained run with PTG or PTG-Lite"),
        "evaluate": ("run", "Show a run's metrics by domain and by class"),
    },
    "prove it at a new site": {
        "suggest": ("site", "Pick which of a site's images to label, as CSV or as a page"),
        "adapt": ("site", "Fit a run to one new site, with or without labels"),
        "check": ("site", "Say whether to trust a run at a new site, and why"),
        "calibrate": ("run", "Fit a temperature, prediction sets and a referral threshold"),
        "compare": ("run", "Say whether one run beats another, on images new to both"),
        "report": ("run", "Write report.html: a run's model card, or a sweep's tables"),
    },
    "ship and watch": {
        "predict": ("run", "Score image files and folders, as CSV"),
        "serve": ("watch", "Score uploaded images over HTTP"),
        "export": ("run", "Write an ONNX model that runs without Pyro or torch"),
        "explain": ("watch", "Show where in each image a run finds its class, as a page"),
        "monitor": ("watch", "Say whether later batches still look like the site"),
    },
    "compare methods": {
        "download": ("data", "Fetch and lay out a benchmark"),
        "sweep": ("sweep", "Compare methods, holding out each domain in turn"),
        "table": ("sweep", "Print a sweep's results table"),
    },
    "work across machines": {
        "summarize": ("consortium", "Write the one file that a site shares in place of its images"),
        "combine": ("consortium", "Make a run from summaries, or grow a run by further sites"),
        "federate": ("consortium", "Exchange summaries and PTG's rounds between sites"),
        "extract": ("consortium", "Fill the feature cache in shards, on cores, GPUs or Slurm"),
        "key": ("data", "Take the key to your runs' patients to another machine"),
        "cache": ("data", "Show or clear the cache of features and decoded images"),
    },
}
_COMMANDS = {name: command for commands in _JOBS.values() for name, command in commands.items()}
#: How a message shows an argument: in backticks, with an underscore, or as "seed is ...".
#: A name within quotes or a path is the user's own text.
_ARGUMENT = re.compile(
    r"`\w+`|(?<![\w/\\.'-])[a-z]+(?:_[a-z0-9]+)+(?![\w/\\']|\.\w)|(?:^|(?<=; ))\w+(?= is )"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise PyvilError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a user's mistake, 1 for a partial result."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # File names come out as they went in.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        # A waiting thread otherwise spins for milliseconds, on a core that the late one needs.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    flags: dict[str, str] = {}

    def show(kind: str, message: object) -> None:
        print(f"{kind}: {_name_flags(str(message), flags)}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", PyvilWarning)
        warnings.showwarning = lambda message, *_, **__: show("warning", message)
        try:
            return _dispatch(argv, flags)
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (PyvilError, OSError) as error:
            show("error", error)
            return 2
        except KeyboardInterrupt:
            print("\nInterrupted. The same command resumes any training.", file=sys.stderr)
            return 130


def _dispatch(argv: list[str], flags: dict[str, str]) -> int:
    """``flags`` learns the command's flag for each Python argument."""
    parser = _Parser(
        prog="pyvil",
        description="Image classifiers that hold up in an unseen domain and say how sure they are.",
        epilog=_overview(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"pyvil {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", dest="command", help="one of those below")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            description=f"{summary}.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        if argv[:1] == [name]:
            action = getattr(import_module(f"pyvil.cli.{module}_commands"), name)(command, argv)
            command.add_argument("--quiet", action="store_true", help="show no progress")
            flags |= {a.dest: a.option_strings[0] for a in command._actions if a.option_strings}
    arguments = vars(parser.parse_args(argv))
    if arguments.pop("command") is None:
        parser.print_help()
        return 0

    from pyvil.progress import quiet

    with quiet(arguments.pop("quiet", False)):
        return action(**arguments) or 0


def _overview() -> str:
    return "\n\n".join(
        "\n".join([f"{job}:", *(f"  {name:<11}{text}" for name, (_, text) in commands.items())])
        for job, commands in _JOBS.items()
    )


def _name_flags(message: str, flags: dict[str, str]) -> str:
    """The library's messages name Python arguments; here the user typed flags."""
    return _ARGUMENT.sub(lambda found: flags.get(found[0].strip("`"), found[0]), message)
