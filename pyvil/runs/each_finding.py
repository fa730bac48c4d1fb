"""Decorators that take a command of one run to each run of a panel."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pyvil.analysis.panel_prediction import joined_verdict, options_by_finding
from pyvil.analysis.safeguards import Promises
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, warn
from pyvil.runs.panel import Panel, has_labels, is_panel, make_panel
from pyvil.runs.run import Run
from pyvil.runs.storage import open_panel

#: What a command of one run is to be called with.
_Call = tuple[Run, list[Any], dict[str, Any]]


def for_panels(instead: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """If the command is given a panel, call ``instead(command, panel, ...)``."""

    def decorate(command: Callable[..., Any]) -> Any:
        @functools.wraps(command)
        def either(*args: Any, **options: Any) -> Any:
            if not args or not is_panel(args[0]):
                return command(*args, **options)
            panel = open_panel(args[0], options.get("device", "auto"))
            return instead(command, panel, *args[1:], **options)

        return either

    return decorate


def derive_each(
    command: Callable[..., Run],
    panel: Panel,
    *site: Any,
    needs_labels: bool = False,
    each_own: Mapping[str, Mapping[str, Any]] = {},
    **options: Any,
) -> Panel:
    """A panel of the command's new runs. One to which a site has nothing to say stays as it is.

    :param each_own: further options of some findings.
    """
    out, overwrite = options.pop("out", None), options.get("overwrite", False)
    if out is not None and panel.path and Path(out).resolve() == panel.path.resolve():
        raise PyvilError("the new run needs a folder other than that of the run it starts from")
    calls = calls_for(panel, site, options)
    labelled = [
        n for n, (run, own, _) in calls.items() if has_labels(run, own, options.get("domain"))
    ]
    has_site = any(each is not None for each in site)

    def make(name: str, folder: Path | None) -> Run:
        run, own, asked = calls[name]
        stays = bool(each_own) and not (has_site or options.get("domain"))
        if labelled and name not in labelled:
            warn(f"the site has no label of '{name}', so nothing is promised of it there")
            stays = needs_labels or not has_site
            asked = {key: value for key, value in asked.items() if key not in vars(Promises())}
        if stays and (name not in each_own or options.get("domain")):
            run = copy.deepcopy(run)
            if folder:
                run.save(folder, overwrite)
            return run
        return command(run, *own, **asked, **each_own.get(name, {}), out=folder)

    return make_panel(panel.classes, make, out, overwrite)


def calibrate_each(
    command: Callable[..., Run], panel: Panel, *site: Any, data: Any = None, **options: Any
) -> Panel:
    """The same, where only labels say anything."""
    return derive_each(command, panel, *site, data, needs_labels=True, **options)


def judge_each(command: Callable[..., Any], panel: Panel, *site: Any, **options: Any) -> Any:
    """The verdict of the finding that fares worst."""
    calls, domain, verdicts = calls_for(panel, site, options), options.get("domain"), {}
    known = [name for name, (run, _, _) in calls.items() if has_labels(run, [], domain)]
    for name, (run, own, asked) in calls.items():
        if known and name not in known:
            asked = {key: value for key, value in asked.items() if key not in ("domain", "labels")}
        verdicts[name] = command(run, *own, **asked)
    return joined_verdict(verdicts)


def calls_for(panel: Panel, site: Sequence[Any], options: dict[str, Any]) -> dict[str, _Call]:
    """For each finding: its run, the site with its labels, and its options."""
    site, calls = [panel.read(each) for each in site if each is not None], {}
    for name, own in options_by_finding(panel.classes, options).items():
        run = panel.questions[name]
        if own.get("data") is not None:
            own = own | {"data": load_data(own["data"], **run.target.keywords(run.target.argument))}
        calls[name] = run, list(map(run.target.read, site)), own
    return calls
