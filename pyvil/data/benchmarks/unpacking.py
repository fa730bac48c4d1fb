"""From a benchmark's archives to ``<domain>/<class>/<image>``, never writing outside it."""

import io
import json
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from pyvil.data.benchmarks.catalogue import BENCHMARKS
from pyvil.data.indexing.folders import read_folder
from pyvil.errors import PyvilError, require

_PACS_CLASSES = ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]
_TERRA_LOCATIONS = {"38", "43", "46", "100"}
_TERRA_CLASSES = {
    "bird",
    "bobcat",
    "cat",
    "coyote",
    "dog",
    "empty",
    "opossum",
    "rabbit",
    "raccoon",
    "squirrel",
}
_DAMAGE = (
    EOFError,
    KeyError,
    IndexError,
    ValueError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


def lay_out(name: str, files: Sequence[Path], target: Path, scratch: Path) -> None:
    target.mkdir(parents=True)
    scratch.mkdir()
    for file in files:
        try:
            if file.suffix == ".parquet":
                _write_parquet(file, target, _PACS_CLASSES if name == "pacs" else [])
            elif "-ubyte" in file.name:
                shutil.copy(file, scratch)
            else:
                _extract(file, scratch)
        except _DAMAGE as error:
            raise PyvilError(f"cannot unpack {file.name}: {error}") from error

    if BENCHMARKS[name].rotated_sources:
        for file in scratch.rglob("*-ubyte*"):
            file.rename(target / file.name)
    elif name == "terra-incognita" and any(scratch.rglob("*.json")):
        _sort_camera_traps(scratch, target)
    elif any(scratch.iterdir()):
        for row in read_folder(scratch).table.itertuples():
            shutil.move(row.path, _place(target, row.domain, row.label, Path(row.path).name))


def _extract(archive: Path, folder: Path) -> None:
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as content:
            for member in content.namelist():
                if not (folder / member).resolve().is_relative_to(folder.resolve()):
                    raise ValueError(f"'{member}' would be written outside its folder")
            content.extractall(folder)
    elif tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
    else:
        raise ValueError("it is not a whole zip or tar archive")


def _write_parquet(file: Path, target: Path, classes: list[str]) -> None:
    require("download", "a Parquet archive", "pyarrow")
    from pyarrow import parquet

    table = parquet.ParquetFile(file)
    if described := (table.schema_arrow.metadata or {}).get(b"huggingface"):
        classes = json.loads(described)["info"]["features"]["label"].get("names", classes)
    for batch in table.iter_batches(64, columns=["image", "domain", "label"]):
        for row in batch.to_pylist():
            content = row["image"]["bytes"]
            name = Path(row["image"]["path"] or "").name
            name = name or f"image.{str(Image.open(io.BytesIO(content)).format).lower()}"
            _place(target, row["domain"], classes[row["label"]], name).write_bytes(content)


def _sort_camera_traps(scratch: Path, target: Path) -> None:
    """The four locations and ten classes of TerraIncognita, from COCO-style annotations."""
    files, chosen = {file.name: file for file in scratch.rglob("*.jpg")}, set()
    for path in scratch.rglob("[!.]*.json"):
        coco = json.loads(path.read_bytes())
        classes = {category["id"]: category["name"] for category in coco["categories"]}
        images = {image["id"]: image for image in coco["images"]}
        for note in coco["annotations"]:
            image, label = images[note["image_id"]], classes[note["category_id"]]
            if str(image["location"]) in _TERRA_LOCATIONS and label in _TERRA_CLASSES:
                chosen.add((f"location_{image['location']}", label, image["file_name"]))
    for domain, label, name in sorted(chosen):
        if name not in files:
            raise PyvilError(f"the annotations name {name}, which none of the archives holds")
        shutil.copy(files[name], _place(target, domain, label, name))


def _place(target: Path, domain: str, label: str, name: str) -> Path:
    """A free path for an image. Its parts come from a download, so each must be a plain name."""
    for part in (domain, label, name):
        if Path(part).name != part or part in ("", ".."):
            raise PyvilError(f"'{part}' is not a plain file or folder name")
    path, copies = target / domain / label / name, 0
    while path.exists():
        copies += 1
        path = path.with_name(f"{copies}_{name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
