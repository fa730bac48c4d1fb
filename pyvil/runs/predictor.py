"""All that turns an image into a prediction, and nothing of how it was made."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, cast

import pandas as pd
from torch import Tensor

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.novelty import Reference
from pyvil.analysis.prediction import BAGS, COLUMNS, Prediction
from pyvil.analysis.target import Target
from pyvil.data.bags import Bag
from pyvil.data.examples import ImageFile
from pyvil.data.fitted_reading import Reading
from pyvil.data.indexing.index import SHOWN, Data
from pyvil.data.loading import load_inputs
from pyvil.errors import PyvilError, within_memory
from pyvil.methods.learner import Learner
from pyvil.models.backbones.adapters import is_adapter
from pyvil.runs.site_memory import SiteMemory
from pyvil.runs.sources import Sources
from pyvil.settings import Settings
from pyvil.training.feed import Feed, training_entry
from pyvil.training.inference import Outputs, count_draws, infer, read_out


@dataclass(frozen=True, eq=False)
class Predictor:
    """Nothing changes it, so runs and threads may share one."""

    learner: Learner
    target: Target
    settings: Settings
    calibration: Calibration = field(default_factory=Calibration)
    reference: Reference | None = None
    reading: Reading = field(default_factory=Reading)
    sources: Sources | None = None
    memory: SiteMemory | None = None
    #: The last classes, which the network lacks and only the site's effect knows.
    taught: tuple[str, ...] = ()

    @property
    def classes(self) -> list[str]:
        return self.target.classes

    @property
    def source_target(self) -> Target:
        """What the network itself was trained to answer."""
        return self.target.without(self.taught)

    @property
    def takes_vectors(self) -> bool:
        """Whether its inputs are feature vectors, and not images."""
        return self.learner.backbone.spec["kind"] == "none"

    def read(self, inputs: Any) -> Data:
        """Whatever names images, as the network is to see them."""
        if (self.reading.bands or self.reading.frame) and len(getattr(inputs, "shape", ())) == 3:
            inputs = [inputs]  # One image of many bands or frames, and no batch of grey ones.
        data = self.reading.apply(load_inputs(inputs, vectors=self.takes_vectors))
        if self.takes_vectors and not data.is_features:
            raise PyvilError(
                "this model takes feature vectors: pass an .npz or Parquet file, a DataFrame, or "
                "an array with a row for each"
            )
        self.reading.warn_of_outliers(data)
        return data

    def infer(
        self,
        data: Data,
        cache: bool = True,
        draws: int | None = None,
        seed: int = 0,
        pixels: bool = False,
        keep_draws: bool = False,
    ) -> Outputs:
        """``cache`` adds activations to the cache, and ``pixels`` decoded images too.

        Features of files that are there already are used either way.
        """
        learner, settings = self.learner, self.settings.model_copy(update={"cache_pixels": pixels})
        draws = count_draws(learner, settings.draws if draws is None else draws)
        learner.model.eval()
        with within_memory("Predict fewer images at a time, or train with a smaller image_size."):
            # Only what comes before the weights that train or are drawn would serve another call.
            if learner.backbone.tuning.rewrites or (draws and _has_drawn_adapters(learner)):
                entry = training_entry(learner, settings) if cache else "pixels"
            else:
                entry = "features" if cache or _are_files(data) else "pixels"
            feed = Feed(learner, self.reading.apply(data), settings, entry, keep=cache)
            return infer(learner, feed, draws, seed, keep_draws)

    def read_out(self, embeddings: Tensor) -> Outputs:
        """The same outputs, from the embeddings that :meth:`infer` gave."""
        return read_out(self.learner, embeddings, count_draws(self.learner, self.settings.draws))

    def prediction(self, data: Data, outputs: Outputs, sources: Collection[str]) -> Prediction:
        """The outputs for ``data``, beside what is known of each image."""
        roles = {"": ""} | dict.fromkeys(sources, "source")
        images = data.table.assign(
            role=[roles.get(domain, "held-out") for domain in data.table["domain"]],
            digest=data.digests,
            picture=data.pictures,
            look=data.looks,
        )
        images = images[[*COLUMNS, "group", "digest", "picture", "look", "others"]].astype(object)
        novelty = self.reference.novelty(outputs.embedding) if self.reference else None
        optional: dict[str, Any] = {
            "draws": outputs.draws,
            "novelty": novelty,
            "asked": self.target,
        }
        prediction = Prediction(*outputs[:2], self.classes, images, self.calibration, **optional)
        return _of_bags(prediction, data, outputs) if self.reading.bags else prediction


def _of_bags(prediction: Prediction, data: Data, outputs: Outputs) -> Prediction:
    """With the image that counts most for each answer, where the outputs came from images."""
    found = [("", "")] * len(data)
    if outputs.evidence is not None:
        places = outputs.evidence[range(len(data)), prediction.answers].tolist()
        rows = [cast(Bag, bag).rows[place] for bag, place in zip(data.examples, places)]
        found = [(row.path, row.example.digest[:SHOWN]) for row in rows]
    evidence = pd.DataFrame(found, columns=["evidence", "evidence_digest"], dtype=object)
    return replace(prediction, images=prediction.images.join(evidence), unit=BAGS)


def _has_drawn_adapters(learner: Learner) -> bool:
    return any(map(is_adapter, learner.guide.sites))


def _are_files(data: Data) -> bool:
    """Others, such as uploads, are seldom in the cache, and looking takes a tenth of a second."""
    return all(type(example) is ImageFile for example in data.examples)
