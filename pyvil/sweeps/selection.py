"""Choosing one trial for each method, held-out domain and seed."""

import pandas as pd

from pyvil.errors import PyvilError, unknown

CELL = ["variant", "holdout", "seed"]
LABELS = {
    "validation": "source validation",
    "leave-one-domain-out": "leave-one-domain-out validation",
    "worst-left-out": "the worst source domain, when each is left out in turn",
    "oracle": "oracle (selected on the held-out domain itself)",
}
LEAVING_OUT = ("leave-one-domain-out", "worst-left-out")


def select(scores: pd.DataFrame, selection: str) -> pd.DataFrame:
    """The rows of ``Sweep.scores()`` that belong to each cell's best trial.

    Best is the highest accuracy, averaged over domains; then the lowest NLL; then the earliest.
    """
    if selection not in LABELS:
        raise unknown("selection", selection, LABELS)
    main = scores[scores["validates_on"] == ""]
    if selection in LEAVING_OUT:
        evidence = scores[scores["validates_on"] != ""]
        if evidence.empty:
            raise PyvilError(f"no runs hold out a source: sweep again with --selection {selection}")
        # A trial that lacks one of its folds would be judged on an easier or harder average.
        folds = evidence.groupby([*CELL, "trial"])["domain"].transform("size")
        evidence = evidence[folds == folds.groupby(evidence["holdout"]).transform("max")]
    elif selection == "validation":
        evidence = main.assign(accuracy=main["val_accuracy"], nll=main["val_nll"])
    else:
        evidence = main
    merit = evidence.groupby([*CELL, "trial"], as_index=False).agg(
        # A spurious feature helps in most sources, and shows only in the one where it is weakest.
        {"accuracy": "min" if selection == "worst-left-out" else "mean", "nll": "mean"}
    )
    merit = merit.merge(main[[*CELL, "trial"]].drop_duplicates())
    best = merit.sort_values(["accuracy", "nll", "trial"], ascending=[False, True, True])
    return main.merge(best.drop_duplicates(CELL)[[*CELL, "trial"]])
