"""The service's answers, as its OpenAPI page describes them."""

from typing import Any, Literal

from pydantic import BaseModel, Field, create_model

from pyvil.analysis.calibration import Calibration

_MEANINGS = {
    "path": "The upload's name",
    "prediction": "The run's answer",
    "confidence": "The probability of that answer",
    "entropy": "All the uncertainty",
    "mutual_information": "The part of it that comes from the weights",
    "novelty": "The share of familiar images that are less unusual than this one",
    "prediction_set": "The classes that cannot be ruled out",
    "refer": "Whether a person should look",
    "flag": "Whether the positive class reaches its threshold",
}
_ERRORS = {
    400: "The form is malformed; or there is no token, and the host is not loopback",
    401: "The token is missing or wrong",
    408: "The upload stalled",
    413: "The request has too many bytes or images",
    422: "The form has no file in the field `image`; or for `/predict`, an image cannot be read",
    500: "The service has failed, and its log says why",
    503: "The service is busy. Try again after `Retry-After` seconds",
}


class Error(BaseModel):
    detail: str = Field(description="The cause")


class Unreadable(BaseModel, extra="forbid"):
    path: str = Field(description=_MEANINGS["path"])
    error: str = Field(description="Why the image cannot be read")


class Health(BaseModel):
    status: Literal["ok"]


class RunFacts(BaseModel):
    """They name no folder, image or patient."""

    classes: list[str]
    method: str
    image_size: int
    sources: list[str]
    adapted_to: str | None = Field(description="What the run was given of its site")
    calibration: Calibration | dict[str, Calibration] = Field(description="Or that of each finding")
    safeguards: list[str] = Field(description="What the run promises, in words")
    weights: list[str] = Field(description="A digest for each member of the run")
    version: str


def row_model(example: dict[str, Any]) -> type[BaseModel]:
    """The fields of a row depend on the run, and are read off one of its rows."""
    fields: dict[str, Any] = {
        # A class may have any name, which a field may not.
        f"column_{index}": (
            list[str | int] if isinstance(value, list) else type(value),
            Field(alias=name, title=name, description=_MEANINGS.get(name)),
        )
        for index, (name, value) in enumerate(example.items())
    }
    meaning = "What `pyvil predict` would warn of for this request; absent if there is nothing"
    fields["warnings"] = list[str], Field(default_factory=list, description=meaning)
    return create_model("Row", __config__={"extra": "forbid"}, **fields)


def answers(model: Any, *errors: int) -> dict[int | str, dict[str, Any]]:
    """A route's ``responses``."""
    failures = {status: {"model": Error, "description": _ERRORS[status]} for status in errors}
    return {200: {"model": model, "description": "The answer"}, **failures}  # type: ignore[dict-item]
