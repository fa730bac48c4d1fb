"""What a run keeps of its sources, so that it can be checked and adapted without them."""

from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from pyvil.analysis.findings import Findings
from pyvil.analysis.novelty import Reference
from pyvil.analysis.probing import Forecast, doubtful_labels
from pyvil.data.indexing.index import Data
from pyvil.runs.predictor import Predictor

_MOST_IMAGES = 20_000


def summarise(
    predictor: Predictor, data: Data, embeddings: Tensor, more: Data | None = None
) -> tuple[Reference, Findings]:
    """From source images with their embeddings, and ``more`` that are yet to be embedded."""
    if more is not None:
        more = more.sample(_MOST_IMAGES // len(more.domains) + 1)
        embeddings = torch.cat([embeddings, predictor.infer(more, draws=0).embedding])
        data = Data(pd.concat([data.table, more.table]))
    table, embeddings = data.table, embeddings.float()
    labels = torch.from_numpy(data.codes("label", predictor.classes))
    domains = torch.from_numpy(data.codes("domain", data.domains))
    doubts = [
        table.loc[row, ["path", "domain", "label"]].to_dict()
        | {"likely": predictor.classes[likely], "probability": probability}
        for row, likely, probability in doubtful_labels(embeddings, labels, domains, table["group"])
    ]
    forecast = Forecast.of(embeddings, labels, domains, data.domains)
    if forecast and predictor.learner.backbone.trained:
        forecast = replace(forecast, basis="fine-tuned")
    return Reference.fit(embeddings, table, labels), Findings(forecast, doubts)
