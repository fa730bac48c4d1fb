"""What a release offers: public names with their signatures, flags, and module paths.

Run in a checkout of a release, this prints the file that later releases are held to.
"""

import contextlib
import inspect
import io
import json
import pkgutil
import re
from importlib import import_module

import pyvil
from pyvil.cli import main


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    if any(p.name.startswith("_") for p in found):  # Built by pyvil alone.
        return None
    return [[p.name, p.kind.name, p.default is not p.empty] for p in found]


def public_objects():
    for package in ["", ".analysis", ".data", ".guides", ".methods", ".models", ".plots"]:
        module = import_module(f"pyvil{package}")
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"pyvil{package}.{name}", value


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("pyvil")]
    names = {name for base in own for name in vars(base)}
    return sorted(name for name in names if not name.startswith(("_", "model_")))


def flags(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def surface():
    names = {}
    for path, value in public_objects():
        names[path] = parameters(value)
        for member in members(value) if inspect.isclass(value) else []:
            attribute = getattr(value, member)
            names[f"{path}.{member}"] = parameters(attribute) if callable(attribute) else None
    return {
        "names": names,
        "homes": {path: value.__module__ for path, value in public_objects()},
        "modules": [m.name for m in pkgutil.walk_packages(pyvil.__path__, "pyvil.")],
        "flags": {
            command: sorted(set(re.findall(r"(?:^  |, )(--[\w-]+)", flags(command), re.M)))
            for command in re.findall(r"^    (\w+)", flags(), re.M)
        },
    }


if __name__ == "__main__":
    print(json.dumps(surface()))
