"""What a run keeps of its sources, so that it can be checked and adapted without them."""

from dataclasses import replace

import torch

from pyvil.analysis.findings import Findings
from pyvil.analysis.novelty import Reference
from pyvil.analysis.probing import Forecast, doubtful_labels
from pyvil.data.indexing.index import Data
from pyvil.runs.anonymity import without_paths
from pyvil.runs.predictor import Predictor

_MOST_IMAGES = 20_000


def summarise(predictor: Predictor, data: Data) -> tuple[Reference, Findings]:
    """From labelled images of the sources."""
    data = data.sample(_MOST_IMAGES // len(data.domains) + 1)
    table = without_paths(data.table.assign(digest=[example.digest for example in data.examples]))
    embeddings = predictor.infer(data, draws=0).embedding.float()
    labels = torch.from_numpy(data.codes("label", predictor.classes))
    domains = torch.from_numpy(data.codes("domain", data.domains))
    doubts = [
        table.loc[row, ["path", "domain", "label", "digest"]].to_dict()
        | {"likely": predictor.classes[likely], "probability": probability}
        for row, likely, probability in doubtful_labels(embeddings, labels, domains, table["group"])
    ]
    forecast = Forecast.of(embeddings, labels, domains, data.domains)
    if forecast and predictor.learner.backbone.trained:
        forecast = replace(forecast, basis="fine-tuned")
    return Reference.fit(embeddings, table, labels), Findings(forecast, doubts)
