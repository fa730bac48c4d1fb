"""Fetching a benchmark's files, checking them, and moving the whole result into place."""

import json
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pyvil.data.benchmarks.catalogue import BENCHMARKS, load_benchmark
from pyvil.data.benchmarks.unpacking import lay_out
from pyvil.errors import PyvilError, require, unknown, warn
from pyvil.files import LOCK, locked, remove
from pyvil.progress import progress, say

_HUB = "https://huggingface.co"
_TIMEOUT = 30


@dataclass(frozen=True)
class Remote:
    url: str
    checksum: str | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


_PACS = f"{_HUB}/datasets/flwrlabs/pacs/resolve/394113073258ead631f617d2e13bb377c0715c4b/data"
_TRAPS = "https://storage.googleapis.com/public-datasets-lila/caltechcameratraps"
_REMOTES = {
    "pacs": [
        Remote(
            f"{_PACS}/train-00000-of-00001.parquet",
            "sha256:4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
        )
    ],
    "vlcs": [Remote(f"{_HUB}/datasets/PTeterwak/DomainBed_OOP/resolve/main/all/VLCS.tar.gz")],
    "terra-incognita": [
        Remote(f"{_TRAPS}/eccv_18_all_images_sm.tar.gz"),
        Remote(f"{_TRAPS}/eccv_18_annotations.tar.gz"),
    ],
}


def download(
    name: str,
    root: str | Path,
    *,
    archives: Sequence[str | Path] = (),
    mirror: str | None = None,
) -> str:
    """Put a benchmark into the data folder ``root``; returns what to pass as ``DATA``.

    A benchmark that is there already is left alone.

    :param archives: local files (zip, tar, parquet or IDX) to use instead of downloading.
    :param mirror: a URL that serves the same paths as the original host.
    """
    if name not in BENCHMARKS:
        raise unknown("benchmark", name, BENCHMARKS)
    for archive in archives:
        if not Path(archive).is_file():
            raise PyvilError(f"{archive} does not exist")
    root, benchmark = Path(root), BENCHMARKS[name]
    target, scratch = root / benchmark.folder, root / f".{name}.download"
    if target.exists():
        say(f"{target} is already there")
        _check(name, root)
        return f"{name}:{root}"

    if not archives:
        require("download", "downloading", "pooch", "requests", "pyarrow")
    with locked(scratch):
        files = [Path(archive) for archive in archives] or list(_fetch(name, root, scratch, mirror))
        with tempfile.TemporaryDirectory(dir=scratch) as staging:
            say(f"Laying out {target}")
            try:
                lay_out(name, files, Path(staging, benchmark.folder), Path(staging, ".unpacked"))
                _check(name, Path(staging))
            except PyvilError as error:
                for file in [] if archives else files:
                    file.unlink()  # or the next attempt would take the bad download again
                raise PyvilError(f"{error}\n{_manual_steps(name, root)}") from error
            target.parent.mkdir(parents=True, exist_ok=True)
            Path(staging, benchmark.folder).rename(target)
    remove(
        root,
        [f"{scratch.name}/{n}" for n in [*([] if archives else (f.name for f in files)), LOCK]],
    )
    say(f"Credit and terms: {benchmark.terms}.")
    return f"{name}:{root}"


def _fetch(name: str, root: Path, folder: Path, mirror: str | None) -> Iterator[Path]:
    import pooch
    import requests

    def located(remote: Remote) -> Remote:
        path = remote.url.split("/", 3)[3]
        return replace(remote, url=f"{mirror.rstrip('/')}/{path}") if mirror else remote

    try:
        for remote in map(located, _remotes(name, mirror)):
            yield Path(
                pooch.retrieve(remote.url, remote.checksum, remote.name, folder, downloader=_stream)
            )
    except (requests.RequestException, KeyError, TypeError, ValueError) as error:
        raise PyvilError(f"cannot download {name}: {error}\n{_manual_steps(name, root)}") from error


def _remotes(name: str, mirror: str | None) -> list[Remote]:
    if name == "office-home":  # Its shards are not pinned, so the hub says which there are.
        import requests

        repository = "datasets/flwrlabs/office-home"
        reply = requests.get(
            f"{(mirror or _HUB).rstrip('/')}/api/{repository}/tree/main/data", timeout=_TIMEOUT
        )
        reply.raise_for_status()
        shards = [file for file in json.loads(reply.content) if file["path"].endswith(".parquet")]
        base = f"{_HUB}/{repository}/resolve/main"
        return [Remote(f"{base}/{file['path']}", f"sha256:{file['lfs']['oid']}") for file in shards]
    if BENCHMARKS[name].rotated_sources:
        from torchvision import datasets

        source = getattr(datasets, BENCHMARKS[name].folder.removesuffix("/raw"))
        return [Remote(source.mirrors[0] + file, f"md5:{md5}") for file, md5 in source.resources]
    return _REMOTES[name]


def _stream(url: str, output: str, _: Any) -> None:
    """A pooch downloader that shows pyvil's progress and refuses a web page."""
    import requests

    with requests.get(url, stream=True, timeout=_TIMEOUT) as reply, Path(output).open("wb") as file:
        reply.raise_for_status()
        if "text/html" in reply.headers.get("content-type", ""):
            raise ValueError(f"{url} gave a web page instead of the file")
        with progress(
            "Downloading (MB)", int(reply.headers.get("content-length", 0)) >> 20
        ) as advance:
            for chunk in reply.iter_content(2**20):
                file.write(chunk)
                advance(1)


def _check(name: str, root: Path) -> None:
    benchmark, data = BENCHMARKS[name], load_benchmark(name, root)
    found = (len(data.domains), len(data.classes))
    if found != (benchmark.domains, benchmark.classes):
        raise PyvilError(
            f"{name} has {benchmark.domains} domains and {benchmark.classes} classes, "
            f"but these files give {found[0]} and {found[1]}"
        )
    if benchmark.images not in (None, len(data)):
        warn(f"this copy of {name} has {len(data):,} images; the papers count {benchmark.images:,}")


def _manual_steps(name: str, root: Path) -> str:
    hub_page = f"the parquet files at {_HUB}/datasets/flwrlabs/office-home"
    where = hub_page if name == "office-home" else " and ".join(r.url for r in _remotes(name, None))
    return (
        f"Fetch {where} by hand, or any archive of the set, then run: "
        f"pyvil download {name} {shlex.quote(str(root))} --archive FILE [--archive FILE ...]"
    )
