"""Which of a site's images to label next."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyvil.analysis.herding import herd
from pyvil.analysis.metrics import group_codes
from pyvil.data.bags import unbundled
from pyvil.data.examples import ImageFile
from pyvil.data.indexing.index import ANSWERED, PICKED, RANDOM, REFERRED, Data
from pyvil.data.indexing.label_files import is_undecidable
from pyvil.errors import PyvilError, warn
from pyvil.files import check_output, to_csv, write_output
from pyvil.new_site.labelling_page import MOST_IMAGES, labelling_page
from pyvil.progress import say
from pyvil.runs.panel import Panel, has_labels
from pyvil.runs.run import Run
from pyvil.runs.scoring import score_site
from pyvil.runs.site import Site
from pyvil.runs.storage import as_runs


def suggest(
    run: Run | Panel | str | Path,
    *site: Any,
    images: int = 30,
    referred: bool = False,
    random: int = 0,
    domain: str | None = None,
    labels: int | None = None,
    data: Any = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    device: str = "auto",
    out: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """A table ``path, label, drawn`` of unlabelled images that together stand for the site.

    With its labels filled in, pass it to :func:`pyvil.adapt` beside the site. The picks are no
    random sample, as the column ``drawn`` says, so no score or guarantee will rest on them. The
    site is given as to ``adapt``. If it has groups, the table has a column ``group`` too.

    :param referred: add every image that the run refers. Their labels teach it, and prove nothing.
    :param random: how many more to draw at random, by ``seed``. They share no image or patient
        with the picks, and ``adapt`` leaves their labels for :func:`pyvil.check`.
    :param data: the run's data, if it has moved, for a rehearsal or a page's examples.
    :param out: a CSV file, or an ``.html`` page on which to label the images.

    >>> run = pyvil.train(data, "erm", "d", steps=20)
    >>> pyvil.suggest(run, domain="d", data=data, images=5).shape
    (5, 3)
    """
    if images < (0 if random > 0 or referred else 1):
        raise PyvilError(f"images is {images}; ask for at least 1")
    if random < 0:
        raise PyvilError(f"random is {random}; it is a number of images")
    runs = as_runs(run, device)
    # The images that stand for a site are the same for every question.
    run = max(runs.values(), key=lambda each: has_labels(each, [], domain))
    referring = [
        r for r in runs.values() if referred and r.calibration.referral_threshold is not None
    ]
    if referred and not referring:
        raise PyvilError("this run refers no image: calibrate it, or adapt it with labels")
    is_page = out is not None and Path(out).suffix.lower() in (".html", ".htm")
    if is_page and run.predictor.takes_vectors:
        raise PyvilError("a page shows images, and this run takes feature vectors. Write a CSV.")
    if is_page and images + random > MOST_IMAGES:
        raise PyvilError(f"a page holds at most {MOST_IMAGES:,} images. Ask for fewer.")
    if out is not None:
        paths = [source for source in site if isinstance(source, str | os.PathLike)]
        check_output(out, [*paths, *run.provenance.files()])
    opened = run.open_site(
        site, domain=domain, labels=labels, data=data, seed=seed, skip_unreadable=skip_unreadable
    )
    whole = _choose(run, opened, images, referring, random, seed)
    chosen = unbundled(whole, bags := run.predictor.reading.bags or "")
    if is_page and len(chosen) > MOST_IMAGES:
        raise PyvilError(
            f"that makes {len(chosen):,} images, and a page holds at most "
            f"{MOST_IMAGES:,}. Write a CSV, or pass a part of the site at a time."
        )
    # Absolute, because the paths in a CSV are read as relative to wherever it is put.
    paths = [
        str(Path(row.example.path).absolute()) if isinstance(row.example, ImageFile) else row.path
        for row in chosen.rows
    ]
    table = pd.DataFrame({"path": paths, "label": "", "drawn": chosen.table["drawn"]}, dtype=object)
    if chosen.table["group"].any():  # Scored without it, a patient's images would each count.
        table["group"] = chosen.table["group"]
    if bags and bags not in table:
        table[bags] = [dict(others)[bags] for others in chosen.table["others"]]
    if any(runs) and not is_page:
        say(f"Label each with the findings that it has, as in {'|'.join([*runs][:2])}, or none.")
    if out is not None:
        text = labelling_page(runs, whole, opened.data, data) if is_page else to_csv(table)
        write_output(out, text.encode(errors="surrogateescape"))
    return table


def _choose(
    run: Run, site: Site, images: int, referring: list[Run], random: int, seed: int
) -> Data:
    """The picks, the referred images, and then the random sample."""
    scored = score_site([run], site)[0]
    site = scored.site
    is_sampled = site.sampled | _withheld_by(run, site.data)
    is_done = site.data.labelled | (site.uses != "") | is_sampled | is_undecidable(site.data)
    if memory := run.predictor.memory:
        is_done |= np.isin(site.data.pictures, memory.undecided)
    if is_done.all():
        raise PyvilError("every image of the site has a label: pass its unlabelled images too")
    sample = _draw(site, ~is_done, random, images, seed) if random else np.arange(0)
    # A patient whose label adapts the run can no longer test it.
    is_barred = is_done | site.with_relatives(is_sampled | np.isin(range(len(site)), sample))
    picks = np.arange(0)
    if images:
        picks = herd(scored.embeddings, images, is_barred)
    if len(picks) < images:
        warn(f"the site has only {len(picks)} unlabelled images to pick, not {images}")
    if len(sample) < random:
        warn(f"the site has only {len(sample)} images for the random sample, not {random}")
    is_open = ~is_done & ~np.isin(range(len(site)), [*picks, *sample])
    each = [scored if r is run else score_site([r], site)[0] for r in referring]
    doubted = np.flatnonzero(is_open & np.any([e.prediction.referred.numpy() for e in each], 0))
    parts = {PICKED: picks, REFERRED: doubted, _kind_of_sample(run, site, random): sample}
    if not len(rows := np.concatenate(list(parts.values()))):
        raise PyvilError("there is nothing to label: the run refers none of the unlabelled images")
    drawn = [kind for kind, part in parts.items() for _ in part]
    return Data(site.data.table.iloc[rows].assign(drawn=drawn))


def _kind_of_sample(run: Run, site: Site, size: int) -> str:
    """Once a batch's referred images have their labels, what is left of it is the easier part."""
    kept = run.predictor.memory.images if run.predictor.memory else None
    corrected = [] if kept is None else list(kept["picture"][kept["drawn"] == REFERRED])
    if size and (site.labelled_as(REFERRED) | np.isin(site.data.pictures, corrected)).any():
        warn(
            "the referred images of this batch are labelled already, so a sample of the rest can "
            "only audit the run's answers. To prove its accuracy, draw from a fresh batch."
        )
        return ANSWERED
    return RANDOM


def _withheld_by(run: Run, data: Data) -> np.ndarray:
    """The random sample of an earlier round, which an adapted run was scored on."""
    has_sample = run.adaptation and run.adaptation.withheld and run.record.scored
    digests = set(run.saved_predictions(named=False).images["digest"]) if has_sample else set()
    return np.array([digest in digests for digest in data.digests])


def _draw(site: Site, is_open: np.ndarray, count: int, picks: int, seed: int) -> np.ndarray:
    """Rows at random, from a random share of the patients, so that some are left to pick from."""
    rng, codes = np.random.default_rng(seed), group_codes(site.data.table["group"])
    is_open = is_open & ~site.with_relatives(site.data.labelled & ~site.sampled)
    patients = rng.permutation(np.unique(codes[is_open]))
    spared = math.ceil(len(patients) * picks / (picks + count))
    if spared >= len(patients) > 1:
        spared -= 1
    if not len(rows := np.flatnonzero(is_open & np.isin(codes, patients[spared:]))):
        raise PyvilError(
            "a random sample needs patients whose labels do not adapt the run, and the site has "
            "none left. Pass images of more patients."
        )
    return rng.permutation(rows)[:count]
