"""A run as one ONNX file, which needs neither Pyro nor torch."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pyvil.analysis.calibration import prediction_sets, referrals, temper
from pyvil.errors import PyvilError, require, warn
from pyvil.files import check_output, write_output
from pyvil.models import Backbone
from pyvil.runs.panel import Panel, share_features
from pyvil.runs.panel_graph import PanelGraph
from pyvil.runs.run import Run
from pyvil.runs.run_format import preprocessing
from pyvil.runs.storage import as_runs
from pyvil.training.inference import average_draws, count_draws, in_plate
from pyvil.training.isolation import isolated

OUTPUTS = ("probabilities", "entropy", "mutual_information")
SAFEGUARDS = ("prediction_set", "refer", "novelty", "embedding")
OPSET = 18
_PROTOBUF_LIMIT = 2**31


def export(
    run: Run | Panel | str | Path,
    out: str | os.PathLike[str],
    draws: int | None = None,
    safeguards: bool | None = None,
) -> Path:
    """Write an ONNX model with the run's seeded draws, site effect and temperature inside.

    The input ``pixels`` is float32 ``[batch, 3, size, size]`` in [0, 1]; normalising is part of
    the model. The metadata holds ``classes``, and what is left to the caller: ``preprocessing``,
    and the thresholds of ``calibration``. A panel's columns are its findings, as in ``predict``.

    :param safeguards: whether to add the outputs ``prediction_set``, ``refer``, ``novelty`` and
        ``embedding``; by default, if the run has prediction sets and referrals.
    """
    require("onnx", "exporting", "onnx", "onnxscript")
    runs = as_runs(run, "cpu")
    run, has_sets = (
        next(iter(runs.values())),
        [r.calibration.set_threshold is not None for r in runs.values()],
    )
    check_output(out, run.provenance.files())
    safeguards = any(has_sets) if safeguards is None else safeguards
    if safeguards and not any(has_sets):
        raise PyvilError(
            "this run has no prediction sets or referral threshold to export: "
            "calibrate it, or adapt it with labels"
        )
    counts = [
        count_draws(r.predictor.learner, r.config["draws"] if draws is None else draws)
        for r in runs.values()
    ]
    is_shared = any(runs) and share_features(runs.values())
    _check_size(run, counts[0], 1 if is_shared else len(runs))
    if run.predictor.learner.backbone.autocast:
        warn(
            "the export is fp32, and this run predicts in bf16, so their probabilities differ. "
            "Train with precision fp32 if they must agree."
        )
    vectors, size = run.predictor.takes_vectors, run.config["image_size"]
    example = torch.zeros((2, len(run.model.standardize.mean)) if vectors else (2, 3, size, size))
    with isolated(), _quiet_exporter():
        graphs = [
            _Graph(r, n, safeguards and own) for r, n, own in zip(runs.values(), counts, has_sets)
        ]
        program = torch.onnx.export(
            (PanelGraph(graphs, is_shared) if any(runs) else graphs[0]).eval(),
            (example,),
            input_names=["features" if vectors else "pixels"],
            output_names=OUTPUTS + SAFEGUARDS if safeguards else OUTPUTS,
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this machine.
    facts = {"classes": run.classes, "draws": counts[0]} | _callers_part(run, safeguards)
    if any(runs):
        each = {name: _callers_part(r, safeguards)["calibration"] for name, r in runs.items()}
        facts |= {"classes": list(runs), "calibration": each}
    for key, value in facts.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    write_output(out, model.SerializeToString())
    return Path(out)


def _callers_part(run: Run, safeguards: bool) -> dict[str, Any]:
    """Nothing that the graph has applied, lest a careful caller apply it again."""
    if (steps := preprocessing(run.predictor)) and not run.predictor.takes_vectors:
        steps = {name: step for name, step in steps.items() if name not in ("mean", "std")}
        steps["pixels"] = "float32 [batch, 3, size, size], divided by 255 and not normalised"
    names = ["positive", "flag_threshold"]
    names += [] if safeguards else ["set_threshold", "class_thresholds", "referral_threshold"]
    thresholds = {n: value for n in names if (value := getattr(run.calibration, n)) is not None}
    positive = run.calibration.positive
    if positive is not None and positive not in run.classes:  # Their probabilities are summed.
        thresholds["positive_columns"] = run.target.screened(positive)[1]
    return {"preprocessing": steps, "calibration": thresholds}


def _check_size(run: Run, draws: int, backbones: int) -> None:
    """Before any weight is drawn."""
    points = backbones * sum(tensor.nbytes for tensor in run.model.state_dict().values())
    drawn = sum(tensor.nbytes for tensor in run.guide.gaussian().loc.values())
    if (size := points + drawn * max(draws, 1)) > 0.9 * _PROTOBUF_LIMIT:
        advice = "Use fewer draws." if draws > 1 else "Train with a smaller backbone."
        raise PyvilError(f"the file would take {size / 2**30:.1f} GB; ONNX allows 2 GB. {advice}")


class _Graph(nn.Module):
    def __init__(self, run: Run, draws: int, safeguards: bool) -> None:
        super().__init__()
        learner = run.predictor.learner
        with torch.no_grad():
            samples = [in_plate(list(group)) for group in learner.passes(draws)]
        # Novelty is that of the embedding at the posterior mean, as the familiar images' is.
        self.passes = len(samples)
        if safeguards and learner.has_bayesian_backbone:
            samples.append(run.guide.median())
        # Copied together, so that they go on sharing their point weights.
        self.networks: Any = copy.deepcopy(nn.ModuleList(map(run.model.at, samples))).cpu()
        for backbone in (each for each in self.modules() if isinstance(each, Backbone)):
            backbone.autocast = None
        self.pooling = copy.deepcopy(run.model.pooling).cpu() if run.model.pooling else None
        self.calibration, self.target, self.safeguards = run.calibration, run.target, safeguards
        self.reference = run.predictor.reference if safeguards else None
        self.familiar = self.reference.familiar() if self.reference else ()

    def _embeddings(self, inputs: Tensor) -> list[Tensor]:
        """Under each network. For a run on bags, the whole batch is one bag."""
        first = self.networks[0].backbone
        if first.is_cut:
            activations = first.trunk(inputs)
            features = [network.backbone.tail(activations) for network in self.networks]
        else:
            features = [network.backbone(inputs) for network in self.networks]
        if self.pooling is not None:
            features = [self.pooling(each)[None] for each in features]
        return [network.standardize(x) for network, x in zip(self.networks, features)]

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        *_, embedding = embeddings = self._embeddings(inputs)
        logits = [n.read_out(x)[0] for n, x in zip(self.networks, embeddings[: self.passes])]
        each = (x.log_softmax(-1) if x.dim() == 3 else x.log_softmax(-1)[None] for x in logits)
        # In double precision, as `predict` has it, or a threshold near 1 would be rounded away.
        log_probs, information = (x.double() for x in average_draws(each))
        probs, *others = temper(log_probs, information, self.calibration)
        outputs = tuple(x.float() for x in (probs, *others))
        if not self.safeguards:
            return outputs
        novelty = torch.zeros_like(embedding[:, 0])  # For a run that keeps no images.
        if self.reference:
            novelty = self.reference.rank(embedding, *self.familiar)
        refer = referrals(probs, novelty, self.calibration)
        sets = self.target.completed(
            prediction_sets(self.target.set_scores(probs), self.calibration)
        )
        return *outputs, sets, refer, novelty, embedding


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
