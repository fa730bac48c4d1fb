"""Domains made by rotating small greyscale images."""

import gzip
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from pyvil.data.examples import InMemory
from pyvil.data.indexing.index import Data, Row
from pyvil.errors import PyvilError

SOURCE_ANGLES = (15, 30, 45, 60, 75)
HELD_OUT_ANGLES = (0, 90)

_Images = tuple[np.ndarray, np.ndarray]  # uint8 images and their labels


def rotated_domains(sources: _Images, held_out: _Images) -> Data:
    """One domain per angle. Rotations of one image share a group, and so a side of the split."""
    return Data.from_rows(
        [*_rows(sources, SOURCE_ANGLES, "s"), *_rows(held_out, HELD_OUT_ANGLES, "t")]
    )


def at_source_angles(data: Data) -> Data:
    """VIL Table 5's in-distribution test: the held-out images, turned as the sources are."""
    upright = data["0"]
    images = np.stack([example.content() for example in upright.examples])
    return Data.from_rows([*_rows((images, upright.table["label"].to_numpy()), SOURCE_ANGLES, "t")])


def rotated_idx(folder: Path, count: int) -> Data:
    """VIL §4.1: ``count`` training images make the sources, and the test set the held-out domains.

    Without the training files, the sources are taken out of the test set instead.
    """
    images, labels = _read_pair(folder, "t10k")
    rng = np.random.default_rng(0)
    if not any(folder.glob("train-images-idx3-ubyte*")):
        chosen, rest = np.split(rng.permutation(len(images)), [min(count, len(images) // 2)])
        return rotated_domains((images[chosen], labels[chosen]), (images[rest], labels[rest]))
    train_images, train_labels = _read_pair(folder, "train")
    chosen = rng.permutation(len(train_images))[:count]
    return rotated_domains((train_images[chosen], train_labels[chosen]), (images, labels))


def rotated_digits() -> Data:
    """scikit-learn's 1,797 handwritten digits at 16 px; a third make the held-out angles."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    small = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    larger = [Image.fromarray(d).resize((14, 14), Image.Resampling.BILINEAR) for d in small]
    images = np.pad(np.array(larger), [(0, 0), (1, 1), (1, 1)])
    held = np.arange(len(images)) % 3 == 0
    return rotated_domains(
        (images[~held], digits.target[~held]), (images[held], digits.target[held])
    )


def _rows(images: _Images, angles: Sequence[int], prefix: str) -> Iterator[Row]:
    for angle in angles:
        for index, (image, label) in enumerate(zip(*images)):
            rotated = Image.fromarray(image).rotate(angle, Image.Resampling.BILINEAR)
            name = f"{prefix}{index}"
            example = InMemory(np.asarray(rotated))
            yield Row(example, f"{angle}/{label}/{name}.png", str(label), str(angle), name)


def _read_pair(folder: Path, part: str) -> _Images:
    images = _read_idx(folder / f"{part}-images-idx3-ubyte.gz")
    return images, _read_idx(folder / f"{part}-labels-idx1-ubyte.gz")


def _read_idx(path: Path) -> np.ndarray:
    unpacked = path.with_suffix("")
    try:
        content = unpacked.read_bytes() if unpacked.exists() else gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, IndexError, ValueError) as error:
        raise PyvilError(f"cannot read {path} ({error}). `pyvil download` fetches it.") from error
