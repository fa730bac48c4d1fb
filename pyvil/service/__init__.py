"""A run behind HTTP."""

import ipaddress
import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pyvil.errors import PyvilError, require
from pyvil.progress import say
from pyvil.runs.ensembles import Ensemble, open_any
from pyvil.runs.run import Run

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["create_app", "serve"]


def create_app(
    run: Run | Ensemble | str | Path,
    *,
    token: str | None = None,
    max_upload: float = 50,
    root_path: str = "",
    log: str | os.PathLike[str] | None = None,
    device: str = "auto",
) -> "FastAPI":
    """The service as an ASGI application, for a server of your own. It needs the ``serve`` extra.

    :param token: what a request must give as ``Authorization: Bearer TOKEN``. Without one, only
        requests that are addressed to this machine's loopback names are answered.
    :param max_upload: the most megabytes of one request. Eight times that may be under way.
    :param root_path: the prefix under which a proxy offers the service, such as ``/cells``.
    :param log: a folder in which to keep what :func:`pyvil.monitor` needs, in a file for each day.
    """
    require("serve", "serving", "fastapi", "fastapi_offline", "python_multipart", "uvicorn")
    from pyvil.service.routes import build_app

    if token is not None and not (token.strip() and token.isascii() and token.isprintable()):
        raise PyvilError("token is empty, or has characters that a header cannot carry")
    if not 0 < max_upload < float("inf"):
        raise PyvilError(f"max_upload is {max_upload}; it is a size in megabytes")
    if not re.fullmatch(r"[\w.~/-]*", root_path):
        raise PyvilError(f"root_path is '{root_path}'; it is a prefix such as /cells, with no host")
    opened = open_any(run, device)
    if next(iter(opened.questions.values())).reader.takes_vectors:
        raise PyvilError("the service takes images, and this run takes feature vectors")
    prefix = f"/{root_path.strip('/')}".rstrip("/")
    folder = None if log is None else Path(log)
    return build_app(opened, token and token.strip(), round(max_upload * 1e6), prefix, folder)


def serve(
    run: Run | Ensemble | str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    max_upload: float = 50,
    root_path: str = "",
    log: str | os.PathLike[str] | None = None,
    device: str = "auto",
) -> None:
    """Answer ``POST /predict`` until interrupted. The settings are those of :func:`create_app`.

    :param port: 0 takes any free one.
    :param token: by default ``$PYVIL_TOKEN``. Any host but loopback needs one.
    """
    token = os.environ.get("PYVIL_TOKEN") if token is None else token
    if token is None and not _is_loopback(host):
        raise PyvilError(
            f"on the host '{host}', other machines could use the service. Set PYVIL_TOKEN to a "
            "secret that they must give."
        )
    app = create_app(
        run, token=token, max_upload=max_upload, root_path=root_path, log=log, device=device
    )
    import uvicorn

    is_six = ":" in host
    try:
        family = socket.AF_INET6 if is_six else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise PyvilError(f"cannot listen on {host} at port {port}: {error}") from error
    address = f"http://{f'[{host}]' if is_six else host}:{listener.getsockname()[1]}"
    say(f"Serving at {address}. Try it at {address}{app.root_path}/docs, and stop it with Ctrl-C.")
    with listener, _logging_requests(), suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False)).run([listener])


@contextmanager
def _logging_requests() -> Iterator[None]:
    logger, handler = logging.getLogger(__name__), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
