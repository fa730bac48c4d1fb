"""A Bloom filter of a site's pictures: its size is fixed, and it has no row for any of them."""

import base64
import zlib
from collections.abc import Sequence

import numpy as np

_BITS, _PROBES = 2**20, 10
#: Beyond this many, more than one new picture in a thousand would be taken for one of them.
MOST_PICTURES = 70_000


def filter_of(pictures: Sequence[str]) -> str:
    """As text. Of too many pictures, it holds a random sample."""
    bits = np.zeros(_BITS, dtype=bool)
    bits[_places(sorted(set(pictures))[:MOST_PICTURES])] = True
    # zlib adds a checksum. It does not compress, so that the size says nothing.
    return base64.b64encode(zlib.compress(np.packbits(bits).tobytes(), level=0)).decode()


def in_filter(text: str, pictures: Sequence[str]) -> np.ndarray:
    """Whether each picture is one of those. A damaged filter raises ``ValueError``."""
    try:
        packed = zlib.decompressobj().decompress(base64.b64decode(text), _BITS // 8 + 1)
    except zlib.error as error:
        raise ValueError("its filter of pictures is damaged") from error
    return np.unpackbits(np.frombuffer(packed, np.uint8)).reshape(_BITS)[_places(pictures)].all(1)


def _places(pictures: Sequence[str]) -> np.ndarray:
    """Double hashing, from the two halves of each digest."""
    halves = np.array([divmod(int(digest, 16), 2**32) for digest in pictures], dtype=np.int64)
    first, second = halves.reshape(-1, 2).T
    return (first[:, None] + np.arange(_PROBES) * (second[:, None] | 1)) % _BITS
