"""Which of a site's images to label next."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from pyvil.analysis.herding import herd
from pyvil.data.examples import ImageFile
from pyvil.data.indexing.index import PICKED
from pyvil.errors import PyvilError, warn
from pyvil.files import check_output, to_csv, write_output
from pyvil.runs.run import Run
from pyvil.runs.storage import as_run


def suggest(
    run: Run | str | Path,
    *site: Any,
    images: int = 30,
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
    site is given as to ``adapt``.

    >>> run = pyvil.train(data, "erm", "d", steps=20)
    >>> pyvil.suggest(run, domain="d", data=data, images=5).shape
    (5, 3)
    """
    if images < 1:
        raise PyvilError(f"images is {images}; ask for at least 1")
    run = as_run(run, device)
    if out is not None:
        paths = [source for source in site if isinstance(source, str | os.PathLike)]
        check_output(out, [*paths, *run.provenance.files()])
    opened = run.open_site(
        site, domain=domain, labels=labels, data=data, seed=seed, skip_unreadable=skip_unreadable
    )
    found, done = opened.data, opened.data.labelled | (opened.uses != "")
    if done.all():
        raise PyvilError("every image of the site has a label: pass its unlabelled images too")
    if (~done).sum() < images:
        warn(f"the site has only {(~done).sum()} unlabelled images, not {images}")
    order = herd(run.predictor.infer(found).embedding, images + done.sum())
    rows = order[~done[order]][:images]
    # Absolute, because the paths in a CSV are read as relative to wherever it is put.
    paths = [
        str(Path(row.example.path).absolute()) if isinstance(row.example, ImageFile) else row.path
        for row in found.table.iloc[rows].itertuples()
    ]
    table = pd.DataFrame({"path": paths, "label": "", "drawn": PICKED}, dtype=object)
    if out is not None:
        write_output(out, to_csv(table).encode(errors="surrogateescape"))
    return table
