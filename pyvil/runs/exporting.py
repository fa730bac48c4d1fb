"""A run as one ONNX file, which needs neither Pyro nor torch."""

import copy
import json
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from pyvil.analysis.calibration import temper
from pyvil.errors import PyvilError, require, warn
from pyvil.files import check_output, write_bytes
from pyvil.runs.encoding import preprocessing
from pyvil.runs.run import Run
from pyvil.runs.storage import as_run
from pyvil.training.inference import count_draws
from pyvil.training.isolation import isolated

OUTPUTS = ("probabilities", "entropy", "mutual_information")
_PROTOBUF_LIMIT = 2**31


def export(run: Run | str | Path, out: str | os.PathLike[str], draws: int | None = None) -> Path:
    """Write an ONNX model with the run's seeded weight draws and its temperature inside.

    The input ``pixels`` is float32 ``[batch, 3, size, size]`` in [0, 1]; normalising is part of
    the model. The metadata holds ``classes``, ``preprocessing`` and ``calibration`` as JSON.
    """
    require("onnx", "exporting", "onnx", "onnxscript")
    run = as_run(run, "cpu")
    check_output(out, run.provenance.files())
    if run.config["precision"] == "bf16":
        warn("the export is fp32, so it differs slightly from this bf16 run")
    draws = count_draws(run.predictor.learner, run.config["draws"] if draws is None else draws)
    steps, size = preprocessing(run.predictor), run.config["image_size"]
    example = torch.zeros((2, 3, size, size) if steps else (2, len(run.model.standardize.mean)))
    with isolated(), _quiet_exporter():
        program = torch.onnx.export(
            _Predictor(run, draws).eval(),
            (example,),
            input_names=["pixels" if steps else "features"],
            output_names=OUTPUTS,
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this machine.
    facts = {"classes": run.classes, "preprocessing": steps, "calibration": asdict(run.calibration)}
    for key, value in (facts | {"draws": draws}).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    write_bytes(Path(out), model.SerializeToString())
    return Path(out)


class _Member(nn.Module):
    """The network with its sites fixed, and nothing of Pyro left in it."""

    def __init__(self, run: Run, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.layers = copy.deepcopy(run.model.at(weights)).cpu()
        self.layers.get_submodule("backbone").autocast = None  # type: ignore[assignment]

    def forward(self, inputs: Tensor) -> Tensor:
        log_probs = self.layers(inputs).log_softmax(-1)
        return log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(0)


class _Predictor(nn.Module):
    def __init__(self, run: Run, draws: int) -> None:
        super().__init__()
        with torch.no_grad():
            samples = list(run.guide.gaussian().draws(draws))
        if sum(w.nbytes for sample in samples for w in sample.values()) > 0.9 * _PROTOBUF_LIMIT:
            raise PyvilError(f"{draws} draws of this network pass ONNX's 2 GB limit. Use fewer.")
        if (
            not run.predictor.learner.has_bayesian_backbone
        ):  # One backbone pass, then all draws at once.
            samples = [{n: torch.stack([s[n] for s in samples]).unsqueeze(1) for n in samples[0]}]
        self.members = nn.ModuleList(_Member(run, sample) for sample in samples)
        self.calibration = run.calibration

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        each = torch.cat([member(inputs) for member in self.members])
        peak = each.amax(0)
        pooled = peak + (each - peak).exp().sum(0).log() - math.log(len(each))
        information = (each.exp() * (each - pooled)).sum(-1).mean(0)
        return temper(pooled, information, self.calibration)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter talks of its own internals, which a user can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
