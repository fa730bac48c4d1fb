"""The forms in which a plot takes predictions, and the curves that they stand for."""

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

from matplotlib.axes import Axes

from pyvil.analysis.prediction import Prediction
from pyvil.errors import PyvilError
from pyvil.plots.style import named_lines

#: One prediction, or a pair ``(probs, labels)`` from any model; or a dict of these.
Predictions = Prediction | tuple[Any, Any] | Mapping[str, Any]


def or_probs_and_labels(plot: Callable[..., Axes]) -> Callable[..., Axes]:
    """Lets ``plot(probs, labels)`` stand for ``plot((probs, labels))``."""

    @wraps(plot)
    def either(*args: Any, **kwargs: Any) -> Axes:
        has_labels = len(args) > 1 and not isinstance(args[1], Axes | None)
        return plot(*((args[:2], *args[2:]) if has_labels else args), **kwargs)

    return either


def as_prediction(given: Any) -> Prediction:
    if isinstance(given, Prediction):
        return given
    return Prediction.from_probabilities(*given if isinstance(given, tuple) else [given])


def series(
    prediction: Predictions, labelled: bool = True
) -> Iterator[tuple[str, Prediction, dict[str, Any]]]:
    held_out = []
    if isinstance(prediction, Mapping):
        prediction = {name: as_prediction(part) for name, part in prediction.items()}
    else:
        whole = as_prediction(prediction)
        prediction = {name: whole[name] for name in whole.domains}
        held_out = [name for name, part in prediction.items() if part.role == "held-out"]
    if not prediction:
        raise PyvilError("there are no predictions to plot: the set is empty")
    for part in prediction.values() if labelled else ():
        _ = part.labels  # Raises before a figure is opened.
    for name, style, label in named_lines(prediction, held_out):
        yield label, prediction[name], style
