"""One way of reading images for a whole data set, fitted to its source domains."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pyvil.data.bags import bundled
from pyvil.data.decoding.band_arrays import Bands
from pyvil.data.decoding.pillow_files import UnreadableImage, blamed_on
from pyvil.data.decoding.rendering import Rendering
from pyvil.data.examples import Example
from pyvil.data.indexing.index import Data, Problem
from pyvil.data.pixel_batches import map_batches
from pyvil.errors import PyvilError, listing, warn

_IMAGES_SAMPLED = 512
_PIXELS_SAMPLED = 2**16
#: Of an image's values at either end: dead and hot pixels.
_TAIL = 0.005
#: Of the range, added at either end: room for a site that reads a little higher or lower.
_MARGIN = 0.1
#: The share of a domain's values that may be clipped, and the least of the range it may fill.
_TOLERANCE = 0.05


@dataclass(frozen=True)
class Reading(Rendering):
    """How images become 8-bit RGB: the intensity mapping, the bands and the frame.

    Make one with :meth:`fit`. ``Reading()`` has no mapping, and chooses nothing.
    """

    #: The column whose cell gathers images into a bag, which is then one example.
    bags: str | None = None

    @classmethod
    def fit(
        cls,
        sources: Data,
        intensity: str | None = "auto",
        bands: str | None = None,
        frame: int | str | None = None,
        bags: str | None = None,
    ) -> "Reading":
        """The reading for these source images, whatever their order.

        The mapping of deep images is fitted on about 512 of them. It covers each one's values from
        the 0.5th to the 99.5th percentile, ignores the one image in a hundred that reaches
        furthest, and adds a tenth of the range at each end. With ``bands`` alone, the pages of a
        plain stack are bands.

        :param intensity: ``"LOW:HIGH"``, the values that become black and white, or ``"auto"``.
        :param bands: one or three numbers from 1, such as ``"4,1,2"``; or ``"rgba"``.
        :param frame: which frame of a stack to take, from 1.
        """
        given = parse_intensity(intensity)
        reading = cls(given, parse_bands(bands), parse_frame(frame), not given, bags=bags)
        if len(sources) and sources.is_features:
            if reading != cls(bags=bags):
                raise PyvilError("intensity, bands and frame are for images, not for features")
            return replace(
                reading, columns=next(filter(None, (e.columns for e in sources.examples)), None)
            )
        if given or (survey := reading._survey(sources).dropna()).empty:
            return reading
        return replace(reading, intensity=_fitted_range(survey))

    def apply(self, data: Data) -> Data:
        """The same data, read in this way in place of any other."""
        rows = zip(data.examples, data.table["others"])
        data = data.with_examples([example.under(self, others) for example, others in rows])
        return bundled(data, self.bags) if self.bags else data

    def outliers(self, data: Data) -> list[Problem]:
        """The domains that this mapping clips, flattens or passes by, judged from a sample."""
        survey = self._survey(data)
        faults = [
            (domain, fault)
            for domain, rows in survey.dropna().groupby("domain")
            for fault in self._faults(rows)
        ]
        if self.intensity:
            unmapped = {row.domain for row in data.rows if row.example.is_plain}
            unmapped |= set(survey["domain"][survey["low"].isna()])
            fault = (
                "some images are 8-bit or have a DICOM window, and so pass by the intensity "
                "mapping, {:.6g} to {:.6g}. Their grey levels may mean something else than those "
                "of the deep images: use the raw files.".format(*self.intensity)
            )
            faults += [(domain, fault) for domain in sorted(unmapped)]
        return [Problem(domain or "the new images", fault) for domain, fault in faults]

    def warn_of_outliers(self, data: Data) -> None:
        """Warn if the values of some domain do not suit the mapping."""
        if problems := self.outliers(data):
            warn(listing([f"{problem.path}: {problem.reason}" for problem in problems], 5, "\n"))

    def describe(self) -> str:
        """One line for people."""
        if self.intensity:
            parts = ["deep values from {:.6g} (black) to {:.6g} (white)".format(*self.intensity)]
        else:
            parts = ["no intensity mapping"]
        if self.bands:
            parts.append("RGBA" if self.bands == "rgba" else f"bands {listing(self.bands)}")
        if self.frame:
            parts.append(f"frame {self.frame}")
        return "; ".join(parts)

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        values = {k: v for k, v in asdict(self).items() if v or k != "bags"}
        return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any] | None) -> "Reading":
        """The inverse of :meth:`to_dict`. Nothing stored gives ``Reading()``."""
        try:
            reading = cls(**stored or {})
        except (AttributeError, TypeError) as error:
            raise PyvilError(f"the stored reading of images is damaged: {error}") from error
        return replace(
            reading,
            intensity=parse_intensity(reading.intensity),
            bands=parse_bands(reading.bands),
            frame=parse_frame(reading.frame),
            columns=tuple(reading.columns) if reading.columns else None,
        )

    def _survey(self, data: Data) -> pd.DataFrame:
        """For each sampled image, quantiles of its deep values and the share clipped, or NaN."""

        def measure(item: tuple[str, Example]) -> tuple[Any, ...] | None:
            domain, example = item
            try:
                with blamed_on(example.path):
                    values = self.deep_values(example.under(self).decoded())
            except UnreadableImage:  # It is named when the images are checked.
                return None
            if values is None:
                return domain, *[math.nan] * 5
            step = math.ceil(math.sqrt(values.size / _PIXELS_SAMPLED))
            values = values[::step, ::step].astype(np.float64)
            if not (values := values[np.isfinite(values)]).size:
                return None
            black, white = self.intensity or (-np.inf, np.inf)
            ranks = np.quantile(values, [0, _TAIL, 1 - _TAIL, 1], method="nearest")
            return domain, *ranks, np.mean((values < black) | (values > white))

        rows = [row for batch in map_batches(measure, _sample(data), 64) for row in batch if row]
        return pd.DataFrame(rows, columns=["domain", "least", "low", "high", "most", "clipped"])

    def _faults(self, survey: pd.DataFrame) -> Iterator[str]:
        low, high = _typical_range(survey)
        found = f"its values run from {low:.6g} to {high:.6g}"
        if not self.intensity:
            yield f"{found}, but the sources needed no intensity mapping, so none is fitted to them"
            return
        black, white = self.intensity
        mapping = f"the intensity mapping, {black:.6g} to {white:.6g}"
        if (clipped := survey["clipped"].mean()) > _TOLERANCE:
            yield f"{found}, and {clipped:.0%} of them fall outside {mapping}. Check the units."
        elif 0 < high - low < _TOLERANCE * (white - black):
            yield f"{found}, which is nearly one grey under {mapping}. Check the units."


def parse_intensity(setting: Any) -> tuple[float, float] | None:
    """``"7800:8300"`` or a pair as two numbers, and ``"auto"`` as ``None``."""
    if setting is None or setting in ("", "auto"):
        return None
    try:
        low, high = map(float, re.split("[:,]", setting) if isinstance(setting, str) else setting)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise PyvilError(
            f"intensity is {setting!r}: it must be auto, or LOW:HIGH with LOW below HIGH, "
            "such as 7800:8300"
        )
    return low, high


def parse_bands(setting: Any) -> Bands:
    """``"4,1,2"``, a number or a list as band numbers; ``"rgba"`` as it is."""
    if setting is None or setting in ("", "auto"):
        return None
    if setting == "rgba":
        return "rgba"
    parts = setting if isinstance(setting, list | tuple) else str(setting).split(",")
    if len(parts) not in (1, 3) or not all(map(_is_position, parts)):
        raise PyvilError(
            f"bands is {setting!r}: it must be one or three band numbers, counted from 1, such as "
            "4,1,2; or rgba"
        )
    return tuple(map(int, parts))


def parse_frame(setting: Any) -> int | None:
    """A frame number, counted from 1."""
    if setting is None or setting == "":
        return None
    if not _is_position(setting):
        raise PyvilError(f"frame is {setting!r}: it must be a whole number, counted from 1")
    return int(setting)


def _is_position(value: object) -> bool:
    return bool(re.fullmatch("[1-9][0-9]{0,8}", str(value).strip()))


def _sample(data: Data) -> list[tuple[str, Example]]:
    """Some images that are not plain, of each domain and class, chosen by content."""
    cells: dict[tuple[str, str], list[tuple[str, Example]]] = {}
    for row, image in ((each, part) for each in data.rows for part in each.example.parts):
        try:
            if not image.is_plain:
                entry = (image.exact_digest, image)
                cells.setdefault((row.domain, row.label), []).append(entry)
        except UnreadableImage:
            continue
    count = max(2, _IMAGES_SAMPLED // max(1, len(cells)))
    return [
        (domain, example)
        for (domain, _), entries in sorted(cells.items())
        for _, example in sorted(entries, key=lambda entry: entry[0])[:count]
    ]


def _typical_range(survey: pd.DataFrame) -> tuple[float, float]:
    """What covers all but the one image in a hundred that reaches furthest at each end."""
    spared = len(survey) // 100
    return float(np.sort(survey["low"])[spared]), float(np.sort(survey["high"])[-1 - spared])


def _fitted_range(survey: pd.DataFrame) -> tuple[float, float]:
    low, high = _typical_range(survey)
    if low == high:  # Sparse images: all that they show lies in their tails.
        low, high = float(survey["least"].min()), float(survey["most"].max())
    margin = _MARGIN * (high - low) or 0.5
    # Data that already fills a usual range keeps it.
    floor = 0 if low >= 0 else -math.inf
    ceiling = next(top for top in (1, 255, 65535, math.inf) if high <= top)
    return float(max(low - margin, floor)), float(min(high + margin, ceiling))
