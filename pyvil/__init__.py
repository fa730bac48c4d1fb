"""Image classifiers that hold up in an unseen domain and say how sure they are::

    data = pyvil.load_data("PACS")
    run = pyvil.train(data, method="vil", holdout="sketch")
    run.predict(data["sketch"]).metrics()

Names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from pyvil import analysis, data, guides, methods, models, plots
    from pyvil.analysis.prediction import Prediction
    from pyvil.data.audit import audit_data
    from pyvil.data.cache import cache_folder, clear_cache
    from pyvil.data.downloads import download
    from pyvil.data.index import Data
    from pyvil.data.loading import load_data
    from pyvil.demo import run_demo
    from pyvil.errors import PyvilError, PyvilWarning
    from pyvil.progress import quiet
    from pyvil.reports import report
    from pyvil.runs.calibrating import calibrate
    from pyvil.runs.exporting import export
    from pyvil.runs.refining import from_modules, refine
    from pyvil.runs.run import Run
    from pyvil.runs.storage import load
    from pyvil.runs.training import train
    from pyvil.sweeps.launch import sweep
    from pyvil.sweeps.results import Sweep, load_sweep

_SUBPACKAGES = ("analysis", "data", "guides", "methods", "models", "plots")
_HOMES = {
    "analysis.prediction": ["Prediction"],
    "data.audit": ["audit_data"],
    "data.cache": ["cache_folder", "clear_cache"],
    "data.downloads": ["download"],
    "data.index": ["Data"],
    "data.loading": ["load_data"],
    "demo": ["run_demo"],
    "errors": ["PyvilError", "PyvilWarning"],
    "progress": ["quiet"],
    "reports": ["report"],
    "runs.calibrating": ["calibrate"],
    "runs.exporting": ["export"],
    "runs.refining": ["from_modules", "refine"],
    "runs.run": ["Run"],
    "runs.storage": ["load"],
    "runs.training": ["train"],
    "sweeps.launch": ["sweep"],
    "sweeps.results": ["Sweep", "load_sweep"],
}

__all__ = [
    "Data",
    "Prediction",
    "PyvilError",
    "PyvilWarning",
    "Run",
    "Sweep",
    "analysis",
    "audit_data",
    "cache_folder",
    "calibrate",
    "clear_cache",
    "data",
    "download",
    "export",
    "from_modules",
    "guides",
    "load",
    "load_data",
    "load_sweep",
    "methods",
    "models",
    "plots",
    "quiet",
    "refine",
    "report",
    "run_demo",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"pyvil.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"pyvil.{home}"), name)
    raise AttributeError(f"module 'pyvil' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
