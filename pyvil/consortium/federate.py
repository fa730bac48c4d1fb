"""Starting a federation: on this machine, or as an app for a consortium's own Flower."""

import os
import re
import tempfile
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pyvil.consortium.at_centre import check_job, coordinate
from pyvil.consortium.at_site import answer
from pyvil.consortium.flower_processes import LocalDeployment, write_app
from pyvil.errors import PyvilError, require
from pyvil.progress import say
from pyvil.runs.run import Run
from pyvil.runs.storage import load
from pyvil.signals import interrupted_by_signals
from pyvil.training.options import gather_options

_Path = str | os.PathLike[str]
_FOR_THE_USER = re.compile(r"(?:pyvil: )(.*)|((?:Combined|Round) .*)")


def federate(
    sites: Sequence[_Path] | Mapping[str, Any],
    out: _Path,
    *,
    rounds: int = 0,
    flower: bool = True,
    patience: float = 3600,
    skip_small_classes: bool = False,
    overwrite: bool = False,
    config: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Rehearse a federation on this machine: a Flower process for each site, and a server.

    :param sites: a folder ``<class>/<image>`` or a table for each, or a dict of them by name.
    :param rounds: of PTG, after the summaries are combined. The same call resumes them.
    :param flower: without it, the same messages pass within this process.
    :param patience: how many seconds to wait for a site's reply.
    :param settings: those of :func:`pyvil.summarize`; and for the rounds ``refine_scope``, which is
        ``last`` by default or ``adapters``, ``alpha``, ``lr``, ``batch_size``, ``delta`` and
        ``moped_kl``.
    """
    names = list(sites) if isinstance(sites, Mapping) else list(map(_name_of, sites))
    data = dict(zip(names, sites.values() if isinstance(sites, Mapping) else sites))
    job = _job(names, out, rounds, overwrite, gather_options(config, settings))
    if not flower:

        def exchange(requests: Mapping[str, bytes]) -> dict[str, bytes]:
            replies = {}
            for site, request in requests.items():
                try:
                    replies[site] = answer(request, data[site], site, "auto", skip_small_classes)
                except PyvilError as error:
                    raise PyvilError(f"at the site {site}, {error}") from error
            return replies

        job["out"] = Path(out)
        return coordinate(exchange, **job)
    require("flower", "a federation", "flwr")
    for name, path in data.items():
        if not isinstance(path, str | os.PathLike) or not Path(path).exists():
            raise PyvilError(f"the site {name} needs a folder or a table on disk for its process")
    with (
        interrupted_by_signals(),
        tempfile.TemporaryDirectory(prefix="pyvil-") as scratch,
        LocalDeployment(Path(scratch)) as deployment,
    ):
        for name, path in data.items():
            deployment.start_site(name, Path(path), {"skip-small-classes": skip_small_classes})
        follow(deployment, write_app(Path(scratch, "app"), job | {"patience": patience}))
    return load(Path(out))


def flower_app(
    sites: Sequence[str],
    out: _Path,
    app: _Path,
    *,
    rounds: int = 0,
    patience: float = 3600,
    overwrite: bool = False,
    config: str | Path | None = None,
    **settings: Any,
) -> Path:
    """Write the folder ``app``, for ``flwr run`` to start on a consortium's own deployment.

    :param sites: the names that their SuperNodes give as ``site``.
    :param out: the run's folder, on the machine of the SuperLink. The rest is as for
        :func:`pyvil.federate`.
    """
    job = _job(list(sites), out, rounds, overwrite, gather_options(config, settings))
    return write_app(Path(app), job | {"patience": patience})


def follow(deployment: LocalDeployment, app: Path) -> None:
    """Run the app to its end, passing on what the server says."""
    lines, told = [], []
    for line in deployment.run(app):
        lines.append(line)
        deployment.check_sites()
        if found := _FOR_THE_USER.match(line):
            told.append(found[1] or found[2])
            if not told[-1].startswith(("error: ", "Saved in")):
                say(told[-1])
    if not any(text.startswith("Saved in") for text in told):
        logs = [deployment.log(name) for name in deployment.processes if name != "run"]
        causes = re.findall(r"pyvil: error: (.*)", "\n".join([*lines, *logs]))
        causes = causes or ["Flower stopped early:\n" + "".join(lines[-30:])]
        raise PyvilError(" ".join(dict.fromkeys(causes)))


def _job(
    sites: list[str], out: _Path, rounds: int, overwrite: bool, settings: dict[str, Any]
) -> dict[str, Any]:
    if rounds and "finetune" in settings:  # As `train` calls it.
        settings.setdefault("refine_scope", settings.pop("finetune"))
    if not isinstance(settings.get("backbone"), str | None):
        raise PyvilError("a federation takes a backbone by its name, which every site can load")
    check_job(sites, rounds, settings)
    place = str(Path(out).absolute())
    return {
        "sites": sites,
        "out": place,
        "rounds": rounds,
        "settings": settings,
        "overwrite": overwrite,
    }


def _name_of(data: _Path) -> str:
    path = Path(data).resolve()
    return unicodedata.normalize("NFC", path.name if path.is_dir() else path.stem)
