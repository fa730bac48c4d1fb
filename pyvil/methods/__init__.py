"""The training methods, one to a file. Importing a method's file registers it."""

from pyvil.methods import (  # noqa: F401
    arm,
    bayes_irm,
    cad,
    coral,
    discriminant,
    erm,
    fish,
    fishr,
    groupdro,
    irm,
    laplace,
    mixup,
    mmd,
    moped,
    ptg,
    ptg_lite,
    sagnet,
    sd,
    selfreg,
    shrink,
    vil,
    vrex,
)
from pyvil.methods.base import Method
from pyvil.methods.learner import Batch
from pyvil.methods.search import Around, Choice, LogUniform
from pyvil.settings import Settings, setting

__all__ = ["Around", "Batch", "Choice", "LogUniform", "Method", "Settings", "setting"]
