"""Data with a feature that tracks the class in the sources and turns against it when held out."""

import numpy as np
from PIL import Image

from pyvil.data.examples import InMemory
from pyvil.data.indexing.index import Data, Row
from pyvil.data.loading import load_data

#: How strongly the spurious features follow the class in each domain.
STRENGTHS = {"weak": 0.1, "middling": 0.4, "strong": 0.7, "test": -0.4}
#: How often the tint does.
AGREEMENT = {"weak": 0.6, "middling": 0.8, "strong": 0.98, "test": 0.1}


def spurious_features(rotated: bool = False, seed: int = 0, spurious: int = 10) -> Data:
    """Two classes, 600 points a domain, and unit noise. Hold out the domain ``test``.

    The first ten features are ±0.3 by class, which gives 83% anywhere. The ``spurious`` others are
    ± the domain's strength. ``rotated`` mixes them all, so that no one feature is to blame.
    """
    rng, labels = np.random.default_rng(seed), np.arange(600) % 2
    inputs = {
        domain: np.outer(2 * labels - 1, [0.3] * 10 + [strength] * spurious)
        + rng.normal(size=(len(labels), 10 + spurious))
        for domain, strength in STRENGTHS.items()
    }
    turn = (
        np.linalg.qr(rng.normal(size=(10 + spurious,) * 2)).Q if rotated else np.eye(10 + spurious)
    )
    return load_data({domain: (x @ turn, labels) for domain, x in inputs.items()})


def tinted(data: Data, seed: int = 0, follows_class: bool = True) -> Data:
    """Images of two classes, dealt into new domains and tinted red or blue. Hold out ``test``.

    Without ``follows_class``, the same images get their tints at random.
    """
    rng, rows = np.random.default_rng(seed), []
    domains = rng.permutation(np.resize(list(AGREEMENT), len(data)))
    for row, label, domain in zip(data.rows, data.codes("label", data.classes), domains):
        agrees = rng.random() < (AGREEMENT[domain] if follows_class else 0.5)
        picture = row.example.content()
        tint = Image.new("RGB", picture.size, "red" if agrees == (label == 0) else "blue")
        rows.append(
            Row(InMemory(Image.blend(picture, tint, 0.3)), row.path, row.label, str(domain))
        )
    return Data.from_rows(rows)
