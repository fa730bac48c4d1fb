"""What the service answers."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import Depends, FastAPI, File, HTTPException, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from pyvil.analysis.safeguards import describe_calibration
from pyvil.runs.ensembles import Ensemble
from pyvil.runs.run import Run
from pyvil.service.guard import Guard
from pyvil.service.scorer import Scorer
from pyvil.version import __version__

_MOST_IMAGES = 64
#: Swagger UI offers a file picker for a list only under this older description.
_FILES = {"items": {"type": "string", "format": "binary"}}


def build_app(run: Run | Ensemble, token: str | None, most_bytes: int) -> FastAPI:
    app = FastAPIOffline(
        title="pyvil",
        version=__version__,
        description="Upload an image, and get its class and how sure the run is.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.add_middleware(Guard, token=token, most_bytes=most_bytes)
    scorer, facts = Scorer(run), _facts(run)
    # The guard checks the token. This only tells the OpenAPI page to ask for it.
    secured = [Depends(HTTPBearer(auto_error=False))] if token else []

    def score(uploads: list[UploadFile]) -> list[dict[str, Any]]:
        if len(uploads) > _MOST_IMAGES:
            raise HTTPException(413, f"a request may hold at most {_MOST_IMAGES} images")
        return scorer.score([(upload.filename or "", upload.file.read()) for upload in uploads])

    @app.post("/predict", dependencies=secured)
    def predict(image: Annotated[list[UploadFile], File(json_schema_extra=_FILES)]) -> Any:
        """The row of `pyvil predict` for one image, or a list of rows for several.

        If any image cannot be read, the answer has status 422 and names each such image.
        """
        rows = score(image)
        if faults := [f"{row['path']}: {row['error']}" for row in rows if "error" in row]:
            raise HTTPException(422, "; ".join(faults))
        return rows[0] if len(rows) == 1 else rows

    @app.post("/predict/batch", dependencies=secured)
    def predict_batch(image: Annotated[list[UploadFile], File(json_schema_extra=_FILES)]) -> Any:
        """Always a list, in which an unreadable image has its `path` and an `error`."""
        return score(image)

    @app.get("/run", dependencies=secured)
    def describe_run() -> dict[str, Any]:
        """The classes, and what the run was adapted to and calibrated for."""
        return facts

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers while the service is up, even if it is busy."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    def home() -> RedirectResponse:
        return RedirectResponse("docs")

    @app.exception_handler(RequestValidationError)
    def ask_for_a_file(request: Request, error: RequestValidationError) -> JSONResponse:
        detail = "send the image itself, as a file in the field 'image' of a multipart form"
        return JSONResponse({"detail": detail}, 422)

    return app


def _facts(run: Run | Ensemble) -> dict[str, Any]:
    """They name no folder, image or patient."""
    first = run.members[0]
    return {
        "classes": run.classes,
        "method": first.config["method"],
        "image_size": first.config["image_size"],
        "sources": run.sources,
        "adapted_to": first.adaptation and first.adaptation.given,
        "calibration": asdict(run.calibration),
        "safeguards": describe_calibration(run.calibration),
        "weights": [member.predictor.learner.digest() for member in run.members],
        "version": __version__,
    }
