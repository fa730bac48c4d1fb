"""Training from scratch."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from pyvil.data.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, listing, warn
from pyvil.files import file_sha256, fingerprint
from pyvil.methods.learner import tensor_digest
from pyvil.progress import say
from pyvil.runs.fitting import Partition, apply_temperature, fit
from pyvil.runs.folder import RunFolder
from pyvil.runs.run import Run
from pyvil.runs.storage import load
from pyvil.settings import RUNTIME
from pyvil.training.chains import new_learner
from pyvil.training.config import Config, gather_options

Work = Callable[[Path | None], Run]


def train(
    data: Any,
    method: str | None = None,
    holdout: str | Sequence[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    config: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Train on every domain but ``holdout``, calibrate on the sources, then score all domains.

    :param data: anything that :func:`load_data` takes.
    :param method: ``vil`` (the default), ``erm``, ``coral``, ..., or a chain such as ``vil+ptg``.
    :param out: a folder for checkpoints and the result. The same call resumes an unfinished run
        there, and returns a finished one.
    :param config: a TOML file of settings.
    :param settings: ``preset``, or any setting of ``pyvil train --help``, with underscores.
        ``backbone`` may also be an ``nn.Module``, which is copied.
    """
    preset = settings.pop("preset", None)
    options = gather_options(config, settings, method=method, holdout=holdout, preset=preset)
    holdout = as_names(options.pop("holdout", None))
    data, module = load_data(data), options.get("backbone")
    resolved = resolve(options, data)
    warn_of_unused(options, [resolved])
    module = module if isinstance(module, nn.Module) else None
    return train_resolved(data, holdout, resolved, out, overwrite, module=module)


def train_resolved(
    data: Data,
    holdout: Sequence[str],
    config: Config,
    out: Any,
    overwrite: bool = False,
    *,
    module: nn.Module | None = None,
    shared_work: Path | None = None,
) -> Run:
    """``shared_work`` is a folder of checkpoints that a sweep's runs have in common."""
    partition = Partition.of(data, holdout, config)
    request = partition.request(config, weights=own_weights(config.settings.backbone, module))

    def prepare() -> Work:
        learner = new_learner(config.settings, module, partition.train)
        untrained = copy.deepcopy(learner) if config.settings.temperature == "domains" else learner

        def work(folder: Path | None) -> Run:
            folder = shared_work or folder
            run = fit(learner, config, partition, folder)
            apply_temperature(run, lambda: untrained, config, partition, folder)
            return run

        return work

    def reopen(path: Path) -> Run:
        return load(path, device=config.settings.device, backbone=module)

    return produce(out, request, overwrite, prepare, reopen, wait=shared_work is not None)


def own_weights(backbone: str | None, module: nn.Module | None = None) -> str | None:
    """A digest of a backbone whose name does not pin it down: a module or a local folder."""
    if module is not None:
        return tensor_digest(module.state_dict())
    if backbone is None or not Path(backbone, "config.json").is_file():
        return None
    files = sorted(
        f for f in Path(backbone).iterdir() if f.suffix in (".bin", ".json", ".safetensors")
    )
    return fingerprint([file_sha256(file) for file in files])


def produce(
    out: Any,
    request: dict[str, Any],
    overwrite: bool,
    prepare: Callable[[], Work],
    reopen: Callable[[Path], Run],
    wait: bool = False,
) -> Run:
    """Make the run, in ``out`` if given. ``prepare`` may fail, and comes before any writing."""
    if out is None:
        run = prepare()(None)
        run._request = request
        return run
    folder = RunFolder(Path(out), request, overwrite)
    if not folder.is_finished():
        work = prepare()
        with folder.claimed(wait) as finished:
            if not finished:
                if any(folder.work.glob("*/checkpoint.safetensors")):
                    say(f"Resuming {out}")
                run = work(folder.work)
                run._request = request
                folder.publish(run)
                return run
    say(f"{out} is already finished")
    return reopen(folder.path)


def resolve(options: Mapping[str, Any], data: Data) -> Config:
    options = {name: value for name, value in options.items() if name != "plugin"}
    backbone = options.get("backbone")
    if data.is_features and backbone not in (None, "none"):
        raise PyvilError("the data holds feature vectors, which take no backbone")
    if not data.is_features and "backbone" in options and backbone in (None, "none"):
        raise PyvilError("images need a backbone; none is for feature vectors")
    if data.is_features:
        options["backbone"] = None
    elif isinstance(backbone, nn.Module):
        options["backbone"] = type(backbone).__name__
    elif isinstance(backbone, os.PathLike):
        options["backbone"] = os.fspath(backbone)
    return Config.resolve(options)


def warn_of_unused(options: Mapping[str, Any], configs: Sequence[Config]) -> None:
    used = {"preset", "plugin", *RUNTIME}.union(*(config.to_dict() for config in configs))
    if unused := sorted(options.keys() - used):
        methods = listing(list(dict.fromkeys(config.method for config in configs)))
        warn(f"{listing(unused)}: no effect on {methods}")


def as_names(domains: Any) -> list[str]:
    if domains is None:
        return []
    return [str(domains)] if isinstance(domains, str | int) else [str(name) for name in domains]
