"""A network's inputs as tensors, starting as deep in the backbone as caching allows."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyvil.data.bags import Bag
from pyvil.data.cache import RowStore
from pyvil.data.examples import Example
from pyvil.data.indexing.index import Data
from pyvil.data.pixel_batches import decode
from pyvil.errors import PyvilError
from pyvil.files import fingerprint
from pyvil.methods.learner import Learner, tensor_digest
from pyvil.models.backbones.acceleration import for_inference
from pyvil.models.backbones.backbone import Entry, probe_pixels
from pyvil.progress import progress
from pyvil.settings import Settings
from pyvil.training.single_threads import map_on_single_threads

#: Raise this when a change to decoding or pooling makes cached rows stale.
_CACHE_VERSION = 1
_MOST_HELD, _POOLED_AT_ONCE = 2**25, 4096


class Feed:
    """``feed[positions]`` is a batch on the learner's device, for ``backbone.starting_at(entry)``.

    Activations are computed once and cached on disk, and so are pixels if ``cache_pixels``. Those
    of the trunk fill at most ``cache_gb``, and any others are computed whenever they are read.

    :param keep: without it, activations that are cached are used, and no others are added.
    """

    def __init__(
        self, learner: Learner, data: Data, settings: Settings, entry: Entry, keep: bool = True
    ) -> None:
        self.learner, self.settings, self.examples = learner, settings, data.examples
        self.data, self.keep = data, keep
        self.backbone = learner.model.at(learner.guide.median()).backbone
        self.entry: Entry = "features" if data.is_features else entry
        self._read: Callable[[np.ndarray], np.ndarray] = self._decode
        width = len(learner.model.standardize.mean)
        if data.is_features != (learner.backbone.spec["kind"] == "none"):
            wanted = "images" if data.is_features else "feature vectors"
            raise PyvilError(f"this model takes {wanted}, and the data holds none")
        #: ``[bags, classes]``: the place in each bag of the image that counts most for a class.
        self.evidence: Tensor | None = None
        if self.examples and isinstance(self.examples[0], Bag):
            self.entry = "features"
            self._read = self._pooled(keep).__getitem__
        elif data.is_features:
            if widths := {len(example.content()) for example in self.examples} - {width}:
                raise PyvilError(f"the model takes {width} features, but some inputs have {widths}")
            self._hold(lambda positions: np.stack([self.examples[p].content() for p in positions]))
        elif entry == "features" and keep:
            store, rows = self._cached((width,), np.float32, self._compute_features)
            self._hold(lambda positions: store.read(rows[positions]))
        elif entry == "features":
            self._read = self._features_without_caching(width).__getitem__
        elif entry == "tail":
            self._read = self._trunk_reader()
        elif settings.cache_pixels:
            shape = (3, settings.image_size, settings.image_size)
            store, rows = self._cached(shape, np.uint8, lambda missing: self._pixels(missing, 256))
            self._read = lambda positions: store.read(rows[positions])

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, positions: np.ndarray) -> Tensor:
        return to_device(self._read(positions), self.learner.device)

    def embeddings(self, positions: np.ndarray) -> Tensor:
        """From a feed of features: those rows, standardised and on the CPU."""
        return self.learner.model.standardize(self[positions]).cpu()

    def batches(self) -> Iterator[Tensor]:
        """Everything, in order."""
        size = 4096 if self.entry == "features" else self._batch_size
        return (to_device(batch, self.learner.device) for batch in self._arrays(size))

    def _arrays(self, size: int) -> Iterator[np.ndarray]:
        if self._read == self._decode:
            return decode(self.examples, self.settings.image_size, size)
        positions = np.arange(len(self))
        return (self._read(positions[start : start + size]) for start in range(0, len(self), size))

    @property
    def _batch_size(self) -> int:
        """On a CPU, small batches stay in its caches and run faster."""
        images = 8 if self.learner.device.type == "cpu" else 128
        return int(np.clip(images * (224 / self.settings.image_size) ** 2, 1, 256))

    def _decode(self, positions: np.ndarray) -> np.ndarray:
        examples = [self.examples[position] for position in positions]
        return next(decode(examples, self.settings.image_size, len(examples)))

    @torch.no_grad()
    def _pooled(self, keep: bool) -> np.ndarray:
        """Each bag's vector. Its images pass a chunk at a time, however many it has."""
        pooling, sizes = self.learner.model.pooling, [len(bag.parts) for bag in self.examples]
        if pooling is None:
            raise PyvilError("this model takes single images, and the data holds bags")
        images = [image for bag in self.examples for image in bag.parts]
        owners, starts = np.arange(len(self)).repeat(sizes), np.cumsum([0, *sizes])
        best = torch.full((len(self), len(pooling.bias)), -torch.inf)
        self.evidence, parts, vectors = torch.zeros_like(best).long(), [], []
        for start in range(0, len(images), _POOLED_AT_ONCE):
            end = min(start + _POOLED_AT_ONCE, len(images))
            features = image_features(self.learner, images[start:end], self.settings, keep)
            for bag in range(owners[start], owners[end - 1] + 1):
                first = max(starts[bag], start)
                own = features[first - start : starts[bag + 1] - start]
                parts.append(pooling.part(own))
                top, place = pooling.scores(own).cpu().max(0)
                self.evidence[bag] = self.evidence[bag].where(
                    top <= best[bag], place + first - starts[bag]
                )
                best[bag] = best[bag].maximum(top)
                if starts[bag + 1] <= end:
                    vectors.append(pooling.join(parts, own.new_tensor(sizes[bag])))
                    parts = []
        return torch.stack(vectors).cpu().numpy()

    def _hold(self, read: Callable[[np.ndarray], np.ndarray]) -> None:
        """Features stay in memory unless they are many."""
        is_small = len(self) * len(self.learner.model.standardize.mean) <= _MOST_HELD
        self._read = read(np.arange(len(self))).__getitem__ if is_small else read

    def _store(self, shape: tuple[int, ...], dtype: type) -> RowStore:
        key: list[object] = [_CACHE_VERSION, self.settings.image_size]
        if self.entry != "pixels":
            autocast = str(self.learner.backbone.autocast)
            key += [self._backbone_digest(), autocast, self.learner.device.type]
        kind = "last_stage" if self.entry == "tail" else self.entry
        return RowStore(kind, fingerprint(*key), shape, dtype)

    def _cached(
        self, shape: tuple[int, ...], dtype: type, compute: Callable
    ) -> tuple[RowStore, np.ndarray]:
        store = self._store(shape, dtype)
        return store, self._fill(store, range(len(self)), compute)

    def _fill(self, store: RowStore, positions: Sequence[int], compute: Callable) -> np.ndarray:
        title = "Decoding images" if self.entry == "pixels" else "Extracting features"
        # Enough batches for decoding to run ahead, and for each thread to have several.
        chunk = min(self._batch_size * max(32, 4 * torch.get_num_threads()), 4096)
        keys = [self.examples[position].key for position in positions]
        return store.fill(keys, lambda some: compute([positions[i] for i in some]), title, chunk)

    def _trunk_reader(self) -> Callable[[np.ndarray], np.ndarray]:
        with torch.no_grad():
            shape = self.backbone.trunk(probe_image(self.settings, self.learner.device)).shape[1:]
        store, keys = self._store(shape, np.float32), [example.key for example in self.examples]
        rows = store.find(keys)
        room = store.room(self.settings.cache_gb * 1e9) if self.keep else 0
        if added := np.flatnonzero(rows < 0)[:room].tolist():
            rows[added] = self._fill(store, added, self._compute_trunk)

        def read(positions: np.ndarray) -> np.ndarray:
            found, is_cached = np.empty((len(positions), *shape), np.float32), rows[positions] >= 0
            found[is_cached] = store.read(rows[positions[is_cached]])
            if missing := positions[~is_cached].tolist():
                found[~is_cached] = np.concatenate(list(self._compute_trunk(missing)))
            return found

        return read

    def _features_without_caching(self, width: int) -> np.ndarray:
        store, features = (
            self._store((width,), np.float32),
            np.empty((len(self), width), np.float32),
        )
        rows = store.find([example.key for example in self.examples])
        features[rows >= 0] = store.read(rows[rows >= 0])
        missing = np.flatnonzero(rows < 0).tolist()
        with progress("Extracting features", len(missing)) as advance:
            places = iter(missing)
            for batch in self._compute_features(missing, pad=False) if missing else ():
                features[list(islice(places, len(batch)))] = batch
                advance(len(batch))
        return features

    def _backbone_digest(self) -> str:
        """Of the architecture and of the weights that the cached activations depend on."""
        backbone, own_code = self.backbone, ""
        if backbone.spec["kind"] == "module":  # Its code may change, which its output will show.
            probe = probe_image(self.settings, self.learner.device)
            with torch.no_grad():
                output = backbone.trunk(probe) if self.entry == "tail" else backbone(probe)
            own_code = tensor_digest({"output": output})
        weights = {
            name: weight
            for name, weight in backbone.state_dict().items()
            if not (
                name.endswith("_prior_loc") or (self.entry == "tail" and backbone.in_tail(name))
            )
        }
        return fingerprint(backbone.spec, own_code, tensor_digest(weights))

    def _pixels(self, positions: list[int], size: int) -> Iterator[np.ndarray]:
        return decode([self.examples[p] for p in positions], self.settings.image_size, size)

    @cached_property
    def _fast_backbone(self) -> Callable:
        return for_inference(self.backbone, probe_image(self.settings, self.learner.device))

    def _compute_features(self, positions: list[int], pad: bool = True) -> Iterator[np.ndarray]:
        if not (self.keep and self.backbone.is_cut):
            pixels = self._pixels(positions, self._batch_size)
            return self._compute(self._fast_backbone, pixels, pad, len(positions))
        # Features follow the adapters, and the trunk's activations serve every state of those.
        trunk = Feed(self.learner, self.data.select(positions), self.settings, "tail")
        return self._compute(self.backbone.tail, trunk._arrays(self._batch_size))

    def _compute_trunk(self, positions: list[int]) -> Iterator[np.ndarray]:
        return self._compute(self.backbone.trunk, self._pixels(positions, self._batch_size))

    def _compute(
        self, network: Callable, batches: Iterator[np.ndarray], pad: bool = True, count: int = 0
    ) -> Iterator[np.ndarray]:
        size, device = self._batch_size, self.learner.device

        @torch.no_grad()
        def activations(pixels: np.ndarray) -> np.ndarray:
            # Kernels round by batch size; padding makes a row the same whatever it came with.
            padded = np.resize(pixels, (size, *pixels.shape[1:])) if pad else pixels
            return network(to_device(padded, device))[: len(pixels)].cpu().numpy()

        # A module of the user's own may not be safe to call from several threads.
        is_shareable = device.type == "cpu" and self.backbone.spec["kind"] != "module"
        if is_shareable and (pad or count > size):
            return map_on_single_threads(activations, batches)
        return map(activations, batches)


def image_features(
    learner: Learner, images: Sequence[Example], settings: Settings, keep: bool = True
) -> Tensor:
    """Of single images, as the backbone gives them."""
    data = Data(pd.DataFrame({"example": images}, dtype=object))
    return Feed(learner, data, settings, "features", keep)[np.arange(len(images))]


def training_entry(learner: Learner, settings: Settings) -> Entry:
    backbone = learner.backbone
    if settings.augment != "none" or backbone.tuning.part == "all":
        return "pixels"
    if not backbone.tuning.trains:
        return "features"
    at_mean = learner.model.at(learner.guide.median()).backbone
    is_chain = backbone.is_cut or at_mean.can_enter_tail(probe_image(settings, learner.device))
    return "tail" if is_chain else "pixels"


def probe_image(settings: Settings, device: torch.device) -> Tensor:
    """A batch of one fixed pattern, to learn what a backbone does."""
    return probe_pixels(settings.image_size).to(device)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
