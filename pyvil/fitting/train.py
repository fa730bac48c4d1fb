"""Training from scratch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from pyvil.analysis.target import Target, keywords_for, target_for
from pyvil.data.indexing.columns import take_columns
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, warn
from pyvil.fitting.partition import Partition
from pyvil.fitting.produce import produce
from pyvil.runs.chain import Chain
from pyvil.runs.folder import RunFolder
from pyvil.runs.panel import Panel, make_panel
from pyvil.runs.run import Run
from pyvil.training.config import Config
from pyvil.training.guides_and_priors import guide_settings, head_priors, prior_digest
from pyvil.training.networks import new_learner, own_weights
from pyvil.training.options import as_names, gather_options, refuse_ignored, resolve


def train(
    data: Any,
    method: str | None = None,
    holdout: str | Sequence[str] | None = None,
    *,
    labels: Sequence[Any] | None = None,
    domains: Sequence[Any] | None = None,
    groups: Sequence[Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    config: str | Path | None = None,
    guide: Any = None,
    prior: Any = None,
    **settings: Any,
) -> Any:
    """Train on every domain but ``holdout``, calibrate on the sources, then score all domains.

    It gives a :class:`Run`, or for ``findings`` a :class:`Panel`.

    :param data: anything that :func:`load_data` takes, with any ``labels``, ``domains`` and
        ``groups``.
    :param method: ``vil`` (the default), ``erm``, ``coral``, ..., or a chain such as ``vil+ptg``.
    :param out: a folder for checkpoints and the result. The same call resumes an unfinished run
        there, and returns a finished one.
    :param config: a TOML file of settings.
    :param guide: the posterior's family: ``AutoNormal``, ``AutoLowRankMultivariateNormal``,
        ``AutoDelta``, a ``functools.partial`` of one, or the setting's name for it.
    :param prior: of the head's Bayesian weights: a Pyro distribution that broadcasts to them, a
        function from their centre to one, or a dict of these by layer or site.
    :param settings: ``preset``, or any setting of ``pyvil train --help-all``, with underscores.
        ``backbone`` may also be an ``nn.Module``, which is copied. ``ptg={"lr": 1e-4}`` sets one
        stage's alone. The keywords of :func:`load_data` that name a table's columns work here too.

    >>> pyvil.train(data, "vil", holdout="d", steps=20)
    Run of vil on feature vectors: 3 classes, 3 source domains, holding out d
    """
    preset, columns = settings.pop("preset", None), take_columns(settings)
    settings = ({} if guide is None else guide_settings(guide)) | settings
    options = gather_options(config, settings, method=method, holdout=holdout, preset=preset)
    holdout = as_names(options.pop("holdout", None))
    columns |= keywords_for(asked := options.get("target", Target.name))
    data = load_data(data, labels=labels, domains=domains, groups=groups, **columns)
    if (target := target_for(asked, data)).questions():
        return _train_each(target, data, holdout, out, overwrite, options | {"prior": prior})
    backbone = options.get("backbone")
    module = backbone if isinstance(backbone, nn.Module) else None
    stages = resolve(options, data, holdout)
    folder = None if out is None else RunFolder(Path(out), overwrite)
    stages = folder.adopt(stages) if folder else stages
    refuse_ignored([stages])
    if prior is not None and not any("guide" in stage.values for stage in stages.stages):
        raise PyvilError(f"{stages.method} has no Bayesian weights to put a prior on")
    partition, priors = Partition.of(data, holdout, stages), {}
    if prior is not None:
        priors = head_priors(prior, new_learner(stages, module, partition.train).model)
    chain = first_step(partition, stages, module, priors)
    return produce(chain, partition, module, folder, priors=priors)


def _train_each(
    target: Target,
    data: Data,
    holdout: list[str],
    out: Any,
    overwrite: bool,
    options: dict[str, Any],
) -> Panel:
    """A site that says nothing of a question is neither a source nor held out for it."""
    holdout, questions = list(map(data.domain_named, holdout)), target.questions()
    target.check(data.select(~data.table["domain"].isin(holdout)))
    prior = options.pop("prior")

    def make(name: str, folder: Path | None) -> Run:
        own = load_data(data, **keywords_for(questions[name]))
        held = [domain for domain in holdout if domain in own.domains]
        asked = options | {"target": questions[name]}
        config, sources = resolve(asked, own, held), len(own.domains) - len(held)
        if sources < config.min_domains <= len(data.domains) - len(holdout):
            asked = _for_one_source(asked, config, own, held)
            warn(f"only one source has labels of '{name}', so it gets the method {asked['method']}")
        return train(own, holdout=held, out=folder, overwrite=overwrite, prior=prior, **asked)

    return make_panel(list(questions), make, out, overwrite)


def _for_one_source(
    options: dict[str, Any], config: Config, data: Data, holdout: list[str]
) -> dict[str, Any]:
    """With nothing to be invariant to: what the default starts from, or else plain training."""
    is_linear = config.settings.head == "linear" and config.settings.site_model
    options = options | {"method": "discriminant" if is_linear else "erm"}
    ignored = resolve(options, data, holdout).ignored
    return {name: value for name, value in options.items() if name not in ignored}


def first_step(
    data: Partition, config: Config, module: nn.Module | None = None, priors: Mapping[str, Any] = {}
) -> Chain:
    weights = own_weights(config.settings.backbone, module)
    prior = prior_digest(priors) if priors else None
    return Chain((data.step("train", config, weights=weights, prior=prior),))
