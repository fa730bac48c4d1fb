"""Keeps the import paths of earlier releases working, without importing anything until asked."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any

_MOVED = {
    "pyvil.cli.training": "pyvil.cli.learning",
    "pyvil.methods.bayesian": "pyvil.methods.moped",
    "pyvil.methods.refining": "pyvil.methods.continuing",
    "pyvil.plots.training": "pyvil.plots.curves",
    "pyvil.reports.run": "pyvil.reports.run_report",
    "pyvil.reports.sweep": "pyvil.reports.sweep_report",
    "pyvil.runs.provenance": "pyvil.runs.record",
    "pyvil.runs.training": "pyvil.runs.starting",
}


class _Redirect:
    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])


def keep_old_paths() -> None:
    sys.meta_path.append(_Redirect())
