"""Knowing a picture again once it has been resized, compressed or trimmed.

A picture's look is ImageHash's pHash: the signs of its 16 × 16 lowest frequencies. Resizing and
compressing flip a few of them. Trimming flips nearly as many as a look-alike differs in, so a near
miss is framed again, and counts only if some framing makes it a close match. Where many pictures
look alike, as under a fixed camera, a match must be that much closer.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import imagehash
import numpy as np
from PIL import Image

_SIDE = 16
BITS = _SIDE**2
#: The most bits in which a copy differs, and in which a trimmed one does before it is framed again.
_SAME, _NEAR = 28, 70
#: Few pictures have this many copies, so the neighbour of that rank shows how alike others are.
#: A copy may differ in a share of the bits by which that one lies beyond mere noise.
_CROWD, _SHARE, _NOISE = 8, 0.4, 16
#: How far each edge is moved, in pixels of the small grey copy on which that is tried.
_MOVES, _GREY = (-5, -3.5, -2, -1, 0, 1, 2, 3.5, 5), 128
#: Trimming a picture that is smaller than this makes another picture.
_LEAST_TRIMMED = 48
_MOST_PAIRS = 2**24
#: Beyond this many comparisons for each picture, suspects are first sought in this many sortings.
_MOST_COMPARED, _SORTINGS, _BLOCK = 10_000, 24, 128


def look_of(picture: Image.Image) -> str:
    """64 hex digits; or ``""`` for a blank picture, whose frequencies are only rounding."""
    grey = _grey(picture)
    return np.packbits(_bits(grey)).tobytes().hex() if np.asarray(grey).std() > 1 else ""


def find_copies(
    looks: Sequence[str],
    known: Sequence[str],
    picture: Callable[[int], Image.Image],
    earlier_only: bool = False,
) -> np.ndarray:
    """For each look, the position in ``known`` of the picture that it is a copy of, or -1.

    :param picture: gives the picture of a near miss, by its position in ``looks``.
    :param earlier_only: the two lists are one, and a picture is compared with those before it.
    """
    found = np.full(len(looks), -1)
    if not any(looks) or not any(known):
        return found
    new, old = _signs(looks), _signs(known)
    suspects = np.arange(len(new))
    if len(new) * len(old) > _MOST_COMPARED * (len(new) + len(old)):
        suspects = _suspects(new, old, earlier_only)
    for rows in np.array_split(suspects, 1 + len(suspects) * len(old) // _MOST_PAIRS):
        matches = _nearest(new[rows], old, rows, np.arange(len(old)) if earlier_only else None)
        for row, nearest, distance, most in zip(rows, *matches):
            if _is_near_miss(distance, most):
                distance = _distance_once_framed(picture(row), old[nearest] > 0)
            if distance <= most:
                found[row] = nearest
    return found


def _nearest(
    new: np.ndarray, old: np.ndarray, rows: np.ndarray, places: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each one's nearest, its distance, and the most that a copy's could be.

    :param places: of ``old``, if only those before a picture's row can be its nearest.
    """
    distances, allowed = (BITS - new @ old.T) / 2, np.full(len(new), float(_SAME))
    if len(old) > _CROWD:
        crowd = np.partition(distances, _CROWD, axis=1)[:, _CROWD]
        allowed = np.minimum(_SHARE * (crowd - _NOISE), _SAME)
    if places is not None:
        distances[rows[:, None] <= places] = BITS
    return distances.argmin(1), distances.min(1), allowed


def _is_near_miss(distance: Any, most: Any) -> Any:
    return (distance > _SAME) & (distance <= _NEAR) & (most > 0.8 * _SAME)


def _suspects(new: np.ndarray, old: np.ndarray, earlier_only: bool) -> np.ndarray:
    """The rows that may be copies, found in linear time (Charikar, 2002).

    When looks are sorted by some of their bits, a copy often lies in its original's block.
    """
    rng = np.random.default_rng(0)
    least, most = np.full(len(new), float(BITS)), np.full(len(new), float(_SAME))
    for _ in range(_SORTINGS):
        weights = np.zeros(BITS, np.float32)
        weights[rng.choice(BITS, 24, replace=False)] = 2.0 ** np.arange(24)
        keys = old @ weights
        blocks = np.array_split(keys.argsort(kind="stable"), -(-len(old) // _BLOCK))
        homes = keys[[block[-1] for block in blocks[:-1]]].searchsorted(new @ weights)
        ends = np.bincount(homes, minlength=len(blocks)).cumsum()
        for block, rows in zip(blocks, np.split(homes.argsort(), ends)):
            _, distance, allowed = _nearest(
                new[rows], old[block], rows, block if earlier_only else None
            )
            least[rows], most[rows] = (
                np.minimum(least[rows], distance),
                np.minimum(most[rows], allowed),
            )
    return np.flatnonzero((least <= most) | _is_near_miss(least, most))


def _distance_once_framed(picture: Image.Image, wanted: np.ndarray) -> int:
    """Each edge in turn is moved to where the look comes nearest to the one that is wanted."""
    if min(picture.size) < _LEAST_TRIMMED:
        return BITS
    margin = int(max(_MOVES))
    padded = Image.fromarray(np.pad(np.asarray(_grey(picture)), margin, mode="edge"))
    whole = np.array([0, 0, _GREY, _GREY]) + margin

    def distance(moves: np.ndarray) -> int:
        framed = padded.resize((4 * _SIDE,) * 2, Image.Resampling.LANCZOS, tuple(whole + moves))
        return int((_bits(framed) != wanted).sum())

    moves = np.zeros(4)
    # Opposite edges are also moved as a pair, since neither alone undoes a shift or a zoom.
    directions = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [1, 1, -1, -1], *np.eye(4)])
    for direction in itertools.chain(directions, directions[3:]):
        tries = [(moves + move * direction).clip(-margin, margin) for move in _MOVES]
        moves = min(tries, key=distance)
        if distance(moves) <= _SAME:
            break
    return distance(moves)


def _grey(picture: Image.Image) -> Image.Image:
    return picture.convert("L").resize((_GREY, _GREY), Image.Resampling.BICUBIC, reducing_gap=3)


def _bits(grey: Image.Image) -> np.ndarray:
    return imagehash.phash(grey, _SIDE).hash.ravel()


def _signs(looks: Sequence[str]) -> np.ndarray:
    """A row of ±1 for each look. A blank one has zeros, and so is half the bits away from any."""
    packed = b"".join(bytes.fromhex(look).ljust(BITS // 8, b"\0") for look in looks)
    signs = 2 * np.unpackbits(np.frombuffer(packed, np.uint8)).astype(np.float32) - 1
    return signs.reshape(len(looks), BITS) * np.array([bool(look) for look in looks])[:, None]
