"""What adapters add to a frozen backbone, and what each part of VIL and PTG adds to them.

python experiments/suite/adapters.py RESULTS SET... [--parts frozen,vil] [--seeds 3] [--shard 0/2]

Each SET is a folder <site>/<class>/<image>, and each of its sites is held out in turn. RESULTS gets
a file for each finished job, so the same command resumes. It ends by printing the table.
"""

import argparse
import functools
import itertools
import time
import warnings
from pathlib import Path

import pandas as pd
from measure import hidden, row

import pyvil
from pyvil.files import write_bytes

ADAPTERS = {"finetune": "adapters"}
PARTS = {
    "frozen": {},
    "erm": ADAPTERS | {"method": "erm"},
    "posterior": ADAPTERS | {"psi_share": 0, "phi_share": 0},
    "posterior, I(ψ)": ADAPTERS | {"phi_share": 0},
    "posterior, I(φ)": ADAPTERS | {"psi_share": 0},
    "vil": ADAPTERS,
}
REFINERS, REFINE_STEPS = ["continue", "ptg", "ptg-lite-nodrop", "ptg-lite"], 20
#: Each row of the table, and the row that it is judged against.
CONTROLS = {
    "frozen": None,
    "erm": "frozen",
    "posterior": "erm",
    "posterior, I(ψ)": "posterior",
    "posterior, I(φ)": "posterior",
    "vil": "posterior",
    "vil+continue": "vil",
    "vil+ptg": "vil+continue",
    "vil+ptg-lite-nodrop": "vil+continue",
    "vil+ptg-lite": "vil+ptg-lite-nodrop",
    "frozen, adapted": None,
    "vil, adapted": "frozen, adapted",
}


def measure(part, data, site, refines, **options):
    started = time.process_time()
    run = pyvil.train(data, holdout=site, **PARTS[part], **options)
    yield row(part, run.predictions[site], seconds=time.process_time() - started)
    if f"{part}, adapted" in CONTROLS:
        yield row(f"{part}, adapted", pyvil.adapt(run, hidden(data[site])).predictions)
    for method in REFINERS if refines and part == "vil" else ():
        refined = pyvil.refine(run, data, method, steps=REFINE_STEPS)
        yield row(f"vil+{method}", refined.predictions[site])


def table(rows):
    """Sets weigh alike. A gain's standard error is over the held-out sites."""
    rows = rows.assign(accuracy=100 * rows["accuracy"])
    each = rows.groupby(["variant", "set", "site"])[["accuracy", "nll"]].mean()
    lines = {}
    for name, control in CONTROLS.items():
        if name in each.index:
            by_set = each.loc[name].groupby("set").mean()
            lines[name] = by_set["accuracy"].to_dict() | by_set.mean().to_dict()
            if control in each.index:
                gains = (each.loc[name] - each.loc[control])["accuracy"]
                gain = gains.groupby("set").mean().mean()
                lines[name] |= {"control": control, "gain": gain, "error": gains.sem()}
    return pd.DataFrame.from_dict(lines, orient="index")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--no-refining", dest="refines", action="store_false")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--images", type=int, help="at most so many of each site")
    parser.add_argument("--shard", default="0/1", help="this process's number, and how many run")
    for setting, kind in {"backbone": str, "image-size": int, "precision": str}.items():
        parser.add_argument(f"--{setting}", type=kind, default=argparse.SUPPRESS)
    given = parser.parse_args()
    options = {n: x for n, x in vars(given).items() if n in ("backbone", "image_size", "precision")}
    shard, shards = map(int, given.shard.split("/"))
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    load = functools.cache(lambda path: pyvil.load_data(path).sample(given.images or 10**9))
    jobs = [
        (seed, part, path, site)
        for seed, part, path in itertools.product(range(given.seeds), given.parts, given.sets)
        for site in load(path).domains
    ]
    for seed, part, path, site in jobs[shard::shards]:
        if not (file := given.results / f"{part}_{path.name}_{site}_{seed}.csv").exists():
            with pyvil.quiet():
                found = measure(part, load(path), site, given.refines, seed=seed, **options)
                rows = pd.DataFrame(found).assign(set=path.name, site=site, seed=seed)
            write_bytes(file, rows.to_csv(index=False, float_format="%.5g").encode())
    print(table(pd.concat(map(pd.read_csv, given.results.glob("*.csv")))).round(3).to_string())
