"""Heat maps for some images, beside the labelled images that they most resemble."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyvil.analysis.prediction import Prediction
from pyvil.data.audit import find_unreadable
from pyvil.data.bags import evidence_of
from pyvil.data.indexing.index import Data
from pyvil.data.indexing.yes_no_labels import YES
from pyvil.errors import PyvilError, listing, unknown, warn
from pyvil.explaining.heat_maps import heat_maps
from pyvil.runs.each_finding import for_panels
from pyvil.runs.panel import Panel
from pyvil.runs.run import Run
from pyvil.runs.storage import as_run

MOST_IMAGES = 200
#: The most labelled images among which similar ones are sought.
_MOST_SEARCHED = 2000
_COLUMNS = ["image", "path", "label", "domain", "similarity", "example"]


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """What :func:`pyvil.explain` returns. :func:`pyvil.report` writes it as a page."""

    data: Data
    prediction: Prediction
    #: The class that each image's map is for.
    targets: list[str]
    #: ``[images, draws, rows, columns]``: the map under each draw of the weights.
    draws: Tensor
    #: A row for each similar image: which ``image`` it is like, its ``path``, ``label`` and
    #: ``domain``, its cosine ``similarity``, and an ``example`` whose ``content()`` is its picture.
    neighbours: pd.DataFrame

    @property
    def maps(self) -> Tensor:
        """``[images, rows, columns]``: what each place adds to the log-odds of the target."""
        return self.draws.mean(1)

    @property
    def spread(self) -> Tensor:
        """The standard deviation of ``maps`` over the posterior; zero for a point model."""
        return self.draws.std(1, correction=0)

    def __len__(self) -> int:
        return len(self.targets)

    def __repr__(self) -> str:
        return "Explanation of {} images, by {} × {} places".format(*self.maps.shape)


def _explain_one(
    command: Any, panel: Panel, inputs: Any, target: str | None = None, **options: Any
) -> Explanation:
    if target is None or target not in panel.questions:
        raise PyvilError(f"name the finding to explain as `target`: {listing(panel.classes, 20)}")
    return command(panel.questions[target], panel.read(inputs), target=YES, **options)


@for_panels(_explain_one)
@torch.inference_mode(False)  # A map is a gradient.
def explain(
    run: Run | str | Path,
    inputs: Any,
    *,
    target: str | None = None,
    similar: int = 4,
    data: Any = None,
    device: str = "auto",
) -> Explanation:
    """Where in each image the run finds its class, and which labelled images are most like it.

    :param inputs: up to 200 images, as :meth:`Run.predict` takes them.
    :param target: the class to explain; by default, each image's predicted one.
    :param similar: how many labelled images to find for each.
    :param data: where to look for them: labelled domains or a labelled site. By default, in the
        run's sources, if they are where they were.
    """
    run = as_run(run, device)
    if run.predictor.takes_vectors:
        raise PyvilError("a heat map needs an image, and this run takes feature vectors")
    if target is not None and str(target) not in run.classes:
        raise unknown("class", str(target), run.classes)
    if not 0 <= similar <= 20:
        raise PyvilError(f"similar is {similar}; it must be from 0 to 20")
    given = run.predictor.read(run.target.read(inputs))
    if len(given) > MOST_IMAGES:
        raise PyvilError(f"{len(given):,} images are over the limit of {MOST_IMAGES}. Pass fewer.")
    labelled = _labelled(run, data) if similar else None
    images, skipped = run.readable(given, cache=False)
    outputs = run.infer(images, cache=False)
    prediction = replace(run.prediction_of(images, outputs), skipped=skipped)
    targets = prediction.answer_names if target is None else [str(target)] * len(images)
    indices = torch.tensor([run.classes.index(name) for name in targets])
    neighbours = pd.DataFrame(columns=_COLUMNS)
    if labelled is not None and len(labelled):
        neighbours = _neighbours(run, images, outputs.embedding, labelled, similar)
    images = evidence_of(images, prediction.images.get("evidence_digest"))
    maps = heat_maps(run.predictor, images, prediction, indices)
    return Explanation(images, prediction, targets, maps, neighbours)


def _labelled(run: Run, data: Any) -> Data | None:
    if data is not None:
        data = run.read_labelled(data)
    else:
        try:
            data = run.provenance.reload()[run.sources]
        except PyvilError:
            warn("the run's data is not at hand, so no similar images are shown. Pass `data`.")
            return None
    data = data.select(data.labelled).sample(_MOST_SEARCHED // len(data.domains) + 1)
    return find_unreadable(run.predictor.reading.apply(data))[0]


def _neighbours(
    run: Run, images: Data, embeddings: Tensor, labelled: Data, count: int
) -> pd.DataFrame:
    """By the features as the head reads them, in which the look of a site counts for little."""
    model, known = run.model, run.infer(labelled, draws=0).embedding
    if model.site_effect is not None:
        shift = model.site_effect.shift.cpu()
        is_new = torch.tensor((~labelled.table["domain"].isin(run.sources)).to_numpy())
        embeddings, known = embeddings - shift, known - is_new[:, None] * shift
    matrix = torch.eye(known.shape[1]) if model.whiten is None else model.whiten.matrix.cpu()
    similarity = normalize(embeddings @ matrix) @ normalize(known @ matrix).T
    similarity[torch.from_numpy(images.pictures[:, None] == labelled.pictures)] = -2
    best = similarity.topk(min(count, len(labelled)))
    table = labelled.table.iloc[best.indices.flatten()].assign(
        image=torch.arange(len(images)).repeat_interleave(best.indices.shape[1]).numpy(),
        similarity=best.values.flatten().numpy(),
    )
    return table.loc[table["similarity"] >= -1, _COLUMNS].reset_index(drop=True)
