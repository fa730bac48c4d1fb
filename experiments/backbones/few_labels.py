"""Preset best on very few labels: with class names, with meaningless names, and with no prior.

python experiments/backbones/few_labels.py DATA --out FILE.csv [--seeds N] [--images N]
"""

import itertools
import warnings

import pandas as pd
from compare import parser_for, scores, summary

import pyvil
from pyvil.training.class_names import class_texts


def priors(classes):
    numbers = class_texts([str(index) for index in range(len(classes))])
    return {
        "none": {"class_prior": "none"},
        "class names": {},
        "0, 1, 2, ...": {"descriptions": dict(zip(classes, numbers))},
    }


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--images", type=int, default=2, help="per class, over all the sources")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    data, rows = pyvil.load_data(arguments.data), []
    for seed, domain in itertools.product(range(arguments.seeds), data.domains):
        is_held_out = data.table["domain"] == domain
        labelled = (
            data.table[~is_held_out].groupby("label").sample(arguments.images, random_state=seed)
        )
        few = data.select(is_held_out | data.table.index.isin(labelled.index))
        for name, options in priors(data.classes).items():
            run = pyvil.train(few, holdout=domain, preset="best", seed=seed, **options)
            rows.append({"prior": name, "seed": seed, "domain": domain} | scores(run))
        pd.DataFrame(rows).to_csv(arguments.out, index=False, float_format="%.5g")
    print(summary(pd.DataFrame(rows), ["prior"]))
