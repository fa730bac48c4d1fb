"""The papers' benchmarks by name, in the layout of a DomainBed data folder."""

from dataclasses import dataclass
from pathlib import Path

from pyvil.data.benchmarks.rotated import HELD_OUT_ANGLES, rotated_idx
from pyvil.data.indexing.folders import read_folder
from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError


@dataclass(frozen=True)
class Benchmark:
    """:param rotated_sources: for a rotated set, how many images each source domain has."""

    folder: str
    domains: int
    classes: int
    images: int | None = None
    rotated_sources: int = 0
    terms: str = ""


BENCHMARKS = {
    "pacs": Benchmark("PACS", 4, 7, 9_991, terms="Li et al., 2017; for research use"),
    "vlcs": Benchmark("VLCS", 4, 5, 10_729, terms="Fang et al., 2013"),
    "office-home": Benchmark(
        "office_home", 4, 65, 15_588, terms="Venkateswara et al., 2017; non-commercial use"
    ),
    "terra-incognita": Benchmark("terra_incognita", 4, 10, 24_788, terms="Beery et al., 2018"),
    "rotated-mnist": Benchmark(
        "MNIST/raw", 7, 10, rotated_sources=2_000, terms="LeCun and Cortes; CC BY-SA 3.0"
    ),
    "rotated-fashion-mnist": Benchmark(
        "FashionMNIST/raw", 7, 10, rotated_sources=10_000, terms="Xiao, Rasul and Vollgraf, 2017"
    ),
}


def load_benchmark(name: str, root: Path) -> Data:
    benchmark = BENCHMARKS[name]
    folder = root / benchmark.folder
    if not folder.is_dir():
        raise PyvilError(f"{folder} does not exist. Run: pyvil download {name} {root}")
    if benchmark.rotated_sources:
        return rotated_idx(folder, benchmark.rotated_sources)
    return read_folder(folder)


def protocol_holdouts(data: Data) -> list[list[str]]:
    """What a sweep holds out: each domain in turn, but 0 and 90 degrees of a rotated set."""
    name = (data.origin or {}).get("source", "").partition(":")[0]
    if name in BENCHMARKS and BENCHMARKS[name].rotated_sources:
        return [[str(angle) for angle in HELD_OUT_ANGLES]]
    return [[domain] for domain in data.domains]
