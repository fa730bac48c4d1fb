"""What a site shares in place of its images, and the file that carries it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
from pydantic import BaseModel, Field, JsonValue, ValidationError
from safetensors import SafetensorError
from safetensors import torch as safetensors
from torch import Tensor

from pyvil.data.fitted_reading import Reading
from pyvil.errors import PyvilError, explain
from pyvil.files import fingerprint, write_output
from pyvil.methods.learner import tensor_digest
from pyvil.models.sites import Summary
from pyvil.runs.picture_filter import in_filter

FORMAT_VERSION, _PANEL = 1, "pyvil_findings"
MOST_BYTES, _MOST_HEADER_BYTES = 2**28, 2**20
#: The settings that shape the features, and so must be the same at every site.
SHARED_SETTINGS = ("backbone", "backbone_options", "depths", "image_size")

_Names = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]


class SummaryHeader(BaseModel, frozen=True):
    """All of a summary but its numbers."""

    sites: _Names
    classes: _Names
    #: :data:`SHARED_SETTINGS`, and those that only rebuild the network.
    settings: dict[str, JsonValue]
    #: A digest of the backbone's weights, pooling and normalisation.
    backbone: str
    reading: dict[str, JsonValue]
    #: One digest for all the pictures of each class at each site, so that none is counted twice.
    folders: list[str]
    #: A filter of all the pictures, so that a run never scores one. It has a checksum of its own.
    pictures: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class SiteSummary:
    """What :func:`pyvil.summarize` returns. Printing it shows all that it holds."""

    header: SummaryHeader
    #: In the units of the backbone's features.
    statistics: Summary
    #: What a message calls it.
    name: str = "a summary"
    #: Whether its labels were given as integers. Its file does not say.
    is_numbered: bool = False

    @property
    def counts(self) -> pd.DataFrame:
        """Images by site and class."""
        counts = self.statistics.counts.long().numpy()
        return pd.DataFrame(counts, self.header.sites, self.header.classes)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write it as safetensors, which holds no code."""
        write_output(path, self.to_bytes())
        return Path(path)

    def to_bytes(self) -> bytes:
        """The content of that file."""
        upper = tuple(torch.triu_indices(*self.statistics.scatter.shape))
        tensors = {
            name: (value[upper] if name.endswith("scatter") else value).float().contiguous()
            for name, value in vars(self.statistics).items()
            if name != "sites"
        }
        header = self.header.model_dump()
        facts = {"format_version": FORMAT_VERSION, "checksum": _checksum(header, tensors)}
        return safetensors.save(tensors, {"pyvil_summary": json.dumps(header | facts)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "SiteSummary":
        """Read and check a file."""
        return cls.from_bytes(_content(path), str(path))

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "SiteSummary":
        """The same, from a file's content."""
        try:
            stored = _stored_header(content)
            header, tensors = SummaryHeader(**stored), safetensors.load(content)
            statistics = _statistics(header, tensors)
            if stored["checksum"] != _checksum(header.model_dump(), tensors):
                raise PyvilError("it has changed since it was written")
            Reading.from_dict(header.reading)
            if header.pictures:
                in_filter(header.pictures, [])
        except (KeyError, SafetensorError, TypeError, ValueError) as error:
            reason = explain(error) if isinstance(error, ValidationError) else str(error)
            reason = f"it has no {error}" if isinstance(error, KeyError) else reason
            raise PyvilError(
                f"cannot use the summary {name}: {reason}. Ask for it again."
            ) from error
        return cls(header, statistics, name)

    def __repr__(self) -> str:
        header, width = self.header, self.statistics.means.shape[-1]
        views, settings = int(self.statistics.views), header.settings
        source = "the given feature vectors"
        if settings["backbone"]:
            reading = Reading.from_dict(header.reading).describe()
            source = f"{settings['backbone']} at {settings['image_size']} px ({reading})"
        lines = [
            f"The summary holds, of {source}:",
            "- the names of the site and its classes, and these numbers of images:",
            *(f"    {line}" for line in self.counts.T.to_string().splitlines()),
            f"- the mean of each class's {width:,} features;",
            f"- one {width:,} × {width:,} matrix of how images vary around those means;",
        ]
        if views:
            lines.append(f"- another of how {views:,} altered copies differ from their images;")
        if header.reading.get("columns"):
            lines.append("- the names of the features;")
        lines += [
            "- checksums of the images as a whole, and of the backbone.",
            "It holds no image, file name or patient id, and no row for any image. Even so,",
            "whoever has one of your images can test whether it was among these.",
        ]
        return "\n".join(lines)


@dataclass(frozen=True, eq=False, repr=False)
class PanelSummary:
    """The summary of each finding that a site marks. Its file holds theirs, each as a tensor."""

    questions: dict[str, SiteSummary]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write it as safetensors."""
        parts = {
            str(number): torch.frombuffer(bytearray(part.to_bytes()), dtype=torch.uint8)
            for number, part in enumerate(self.questions.values())
        }
        if len(content := safetensors.save(parts, {_PANEL: "1"})) > MOST_BYTES:
            raise PyvilError("that is over the limit of 256 MiB for a summary: ask fewer findings")
        write_output(path, content)
        return Path(path)

    def __repr__(self) -> str:
        return "\n\n".join(f"{name}:\n{part}" for name, part in self.questions.items())


def load_summary(path: str | os.PathLike[str]) -> SiteSummary | PanelSummary:
    """Read and check a file of either kind."""
    content = _content(path)
    if _PANEL.encode() not in content[8 : 8 + int.from_bytes(content[:8], "little")]:
        return SiteSummary.from_bytes(content, str(path))
    try:
        stored = sorted(safetensors.load(content).items(), key=lambda item: item[0].zfill(9))
        parts = [SiteSummary.from_bytes(each.numpy().tobytes(), str(path)) for _, each in stored]
        names = [str(part.header.settings["target"]).partition(":")[2] for part in parts]
    except (KeyError, SafetensorError, TypeError) as error:
        raise PyvilError(f"cannot use the summary {path}: {error}. Ask for it again.") from error
    return PanelSummary({each.partition(",")[0]: part for each, part in zip(names, parts)})


def _content(path: str | os.PathLike[str]) -> bytes:
    if not Path(path).is_file():
        raise PyvilError(f"{path} does not exist")
    if Path(path).stat().st_size > MOST_BYTES:
        raise PyvilError(f"{path} is over the limit of 256 MiB for a summary")
    return Path(path).read_bytes()


def _stored_header(content: bytes) -> dict[str, Any]:
    # The library reads a header only from a file, and a federation's summaries are in memory.
    length = int.from_bytes(content[:8], "little")
    if length > _MOST_HEADER_BYTES or b"pyvil_summary" not in content[8 : 8 + length]:
        raise PyvilError("it is no file of `pyvil summarize`, or its beginning is damaged")
    stored = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["pyvil_summary"])
    if stored["format_version"] != FORMAT_VERSION:
        raise PyvilError(f"it has format {stored['format_version']}, from another release of pyvil")
    return stored


def _statistics(header: SummaryHeader, tensors: dict[str, Tensor]) -> Summary:
    cells, width = (len(header.sites), len(header.classes)), (0, *tensors["means"].shape)[-1]
    triangle = (width * (width + 1) // 2,)
    shapes = {"counts": cells, "means": (*cells, width), "views": ()}
    shapes |= {"scatter": triangle, "view_scatter": triangle}
    if {name: tuple(value.shape) for name, value in tensors.items()} != shapes or not width:
        raise PyvilError("its arrays do not fit its sites and classes")
    if cells != (len(set(header.sites)), len(set(header.classes))):
        raise PyvilError("it names a site or a class twice")
    if lacking := [name for name in SHARED_SETTINGS if name not in header.settings]:
        raise KeyError(lacking[0])
    for name, value in tensors.items():
        if value.dtype != torch.float32 or not (value.abs() < 1e18).all():
            raise PyvilError(f"its array '{name}' holds values that are not finite")
    counts = tensors["counts"]
    if (counts != counts.round().abs()).any() or not (counts.any(0).all() and counts.any(1).all()):
        raise PyvilError("its counts are not those of any images")
    scatters, upper = {}, tuple(torch.triu_indices(width, width))
    for name in ("scatter", "view_scatter"):
        scatters[name] = matrix = torch.zeros(width, width)
        matrix[upper] = matrix.T[upper] = tensors[name]
        ridge = 1e-5 * matrix.trace().abs() + 1e-12
        if torch.linalg.cholesky_ex(matrix.double() + ridge * torch.eye(width)).info:
            raise PyvilError(f"its array '{name}' is not that of any images")
    return Summary(tuple(header.sites), **tensors | scatters)


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    covered = {name: value for name, value in header.items() if name != "pictures"}
    return fingerprint(covered, tensor_digest(tensors))
