"""The training methods, one to a file. Importing a method's file registers it."""

from pyvil.methods import coral, erm, fish, moped, ptg, ptg_lite, selfreg, vil  # noqa: F401
from pyvil.methods.base import Method
from pyvil.methods.learner import Batch
from pyvil.methods.search import Around, Choice, LogUniform
from pyvil.settings import Settings, setting

__all__ = ["Around", "Batch", "Choice", "LogUniform", "Method", "Settings", "setting"]
