"""A Flower app's folder, and a whole Flower deployment on this machine's loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pyvil.errors import PyvilError
from pyvil.files import write_output

#: Flower would otherwise report its use, look for updates and install packages.
PRIVATE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
_HOST = "127.0.0.1"
_PROJECT = """\
[project]
name = "pyvil-federation"
version = "1.0.0"
description = "Summaries and PTG's rounds, by pyvil"
license = "MIT"

[tool.flwr.app]
publisher = "pyvil"

[tool.flwr.app.components]
serverapp = "app:server"
clientapp = "app:client"

[tool.flwr.app.config]
job = {job}
"""
_MODULE = f"""\
import os

os.environ.update({PRIVATE})

from pyvil.consortium import flower_apps

client = flower_apps.client
server = flower_apps.server
"""


def write_app(folder: Path, job: dict[str, Any]) -> Path:
    """What ``flwr run`` takes. A JSON string is a TOML string too."""
    write_output(
        folder / "pyproject.toml", _PROJECT.format(job=json.dumps(json.dumps(job))).encode()
    )
    write_output(folder / "app.py", _MODULE.encode())
    return folder


class LocalDeployment:
    """A SuperLink, and a SuperNode for each site. Leaving the context ends them all."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.port = scratch, _free_port()
        self.processes: dict[str, subprocess.Popen] = {}

    def __enter__(self) -> Self:
        link = ["flower-superlink", "--insecure", "--host", _HOST, "--port", str(self.port)]
        self._start("link", link)
        return self

    def __exit__(self, *error: object) -> None:
        for name in list(self.processes):
            self.kill(name)

    def start_site(self, site: str, data: Path, own: dict[str, Any], **options: Any) -> None:
        """``own`` is the rest of its node config, and ``options`` go to ``Popen``."""
        values = {"site": site, "data": str(data.absolute())} | own
        config = self.home(f"site-{site}") / "node.toml"
        lines = [
            f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()
        ]
        config.write_text("\n".join(lines))
        command = ["flower-supernode", "--insecure", "--superlink", f"{_HOST}:{self.port}"]
        command += ["--host", _HOST, "--port", str(_free_port()), "--node-config", str(config)]
        self._wait_for_link()
        self._start(f"site-{site}", command, **options)

    def run(self, app: Path) -> Iterator[str]:
        """The lines of the server's log, as they come."""
        connection = f'[superlink.here]\naddress = "{_HOST}:{self.port}"\ninsecure = true\n'
        (self.home("run") / "config.toml").write_text(
            f'[superlink]\ndefault = "here"\n{connection}'
        )
        command = ["flwr", "run", str(app), "here", "--stream"]
        yield from self._start("run", command, stdout=subprocess.PIPE, text=True).stdout or ()

    def check_sites(self) -> None:
        """Nothing here would start a site again, so it is no use waiting for one that has died."""
        for name, process in self.processes.items():
            if name.startswith("site-") and process.poll() is not None:
                site = name.removeprefix("site-")
                raise PyvilError(f"the site {site} has stopped:\n{self.log(name)[-2000:]}")

    def log(self, name: str) -> str:
        return (self.home(name) / "log").read_text(errors="replace")

    def kill(self, name: str) -> None:
        """With all that it has started."""
        with (process := self.processes.pop(name)), suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def home(self, name: str) -> Path:
        (home := self.scratch / name.encode(errors="replace").hex()).mkdir(exist_ok=True)
        return home

    def _start(self, name: str, command: list[str], **options: Any) -> subprocess.Popen:
        # Flower starts its helpers by name, and they lie beside this Python.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        own = {"FLWR_HOME": str(self.home(name)), "PATH": path, "PYTHONUNBUFFERED": "1"}
        environment = os.environ | PRIVATE | own | {"no_proxy": _HOST} | options.pop("env", {})
        with (self.home(name) / "log").open("ab") as log:
            options.setdefault("stdout", log)
            options.setdefault("stderr", subprocess.STDOUT)
            self.processes[name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
                **options,
            )
        return self.processes[name]

    def _wait_for_link(self) -> None:
        while self.processes["link"].poll() is None:
            with suppress(OSError), socket.create_connection((_HOST, self.port)):
                return
            time.sleep(0.2)
        raise PyvilError(f"Flower's SuperLink did not start:\n{self.log('link')[-2000:]}")


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return listener.getsockname()[1]
