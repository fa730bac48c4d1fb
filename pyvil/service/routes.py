"""What the service answers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, File, Form, HTTPException, Request, UploadFile
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from pyvil.analysis.safeguards import describe_calibration
from pyvil.runs.ensembles import Ensemble
from pyvil.runs.panel import Panel
from pyvil.runs.run import Run
from pyvil.service.guard import Guard, busy
from pyvil.service.schema import Health, RunFacts, Unreadable, answers, row_model
from pyvil.service.scorer import PanelScorer, Scorer
from pyvil.version import __version__

#: In one request, and in all that await their answers.
_MOST_IMAGES, MOST_WAITING = 64, 512
#: Swagger UI offers a file picker for a list only under this older description.
_FILES = {"items": {"type": "string", "format": "binary"}}
_Images = Annotated[list[UploadFile], File(json_schema_extra=_FILES)]
_Group = Annotated[str, Form(description="The images' patient or slide, for `pyvil monitor`")]


def build_app(
    run: Run | Ensemble | Panel,
    token: str | None,
    most_bytes: int,
    root_path: str,
    log: Path | None,
) -> FastAPI:
    app = FastAPIOffline(
        root_path=root_path,
        title="pyvil",
        version=__version__,
        description="Upload an image, and get its class and how sure the run is.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.add_middleware(Guard, token=token, most_bytes=most_bytes)
    scorer = PanelScorer(run, log) if isinstance(run, Panel) else Scorer(run, log)
    facts, waiting = _facts(run), 0
    row: Any = row_model(scorer.example())
    # The guard checks the token. This only tells the OpenAPI page to ask for it.
    secured = [Depends(HTTPBearer(auto_error=False))] if token else []
    denied = [401] if token else [400]
    errors = sorted({*denied, 400, 408, 413, 422, 500, 503})

    async def score(uploads: list[UploadFile], group: str) -> list[dict[str, Any]]:
        nonlocal waiting
        if len(uploads) > _MOST_IMAGES:
            raise HTTPException(413, f"a request may hold at most {_MOST_IMAGES} images")
        if waiting + len(uploads) > MOST_WAITING:
            raise busy()
        waiting += len(uploads)
        try:
            files = [(upload.filename or "", upload.file) for upload in uploads]
            return await run_in_threadpool(scorer.score, files, group.strip())
        finally:
            waiting -= len(uploads)

    @app.post("/predict", dependencies=secured, responses=answers(row | list[row], *errors))
    async def predict(image: _Images, group: _Group = "") -> JSONResponse:
        """The row of `pyvil predict` for one image, or a list of rows for several.

        If any image cannot be read, the answer has status 422 and names each such image.
        """
        rows = await score(image, group)
        if faults := [f"{row['path']}: {row['error']}" for row in rows if "error" in row]:
            raise HTTPException(422, "; ".join(faults))
        return JSONResponse(rows[0] if len(rows) == 1 else rows)

    @app.post(
        "/predict/batch", dependencies=secured, responses=answers(list[row | Unreadable], *errors)
    )
    async def predict_batch(image: _Images, group: _Group = "") -> JSONResponse:
        """Always a list, in which an unreadable image has its `path` and an `error`."""
        return JSONResponse(await score(image, group))

    @app.get("/run", dependencies=secured, responses=answers(RunFacts, *denied))
    async def describe_run() -> RunFacts:
        """The classes, and what the run was adapted to and calibrated for."""
        return facts

    @app.get("/health")
    async def health() -> Health:
        """Answers while the service is up, even if it is busy."""
        return Health(status="ok")

    @app.get("/", include_in_schema=False)
    async def home() -> RedirectResponse:
        return RedirectResponse("docs")

    @app.exception_handler(Exception)
    async def own_up(request: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": "the service has failed, and its log says why"}, 500)

    @app.exception_handler(RequestValidationError)
    async def ask_for_a_file(request: Request, error: RequestValidationError) -> JSONResponse:
        detail = "send the image itself, as a file in the field 'image' of a multipart form"
        return JSONResponse({"detail": detail}, 422)

    return app


def _facts(run: Run | Ensemble | Panel) -> RunFacts:
    questions: Mapping[str, Run | Ensemble] = run.questions
    members = [member for each in questions.values() for member in each.members]
    first, calibrations = members[0], {name: each.calibration for name, each in questions.items()}
    return RunFacts(
        classes=run.classes,
        method=first.config["method"],
        image_size=first.config["image_size"],
        sources=list(dict.fromkeys(name for each in members for name in each.sources)),
        adapted_to=first.adaptation.given if first.adaptation else None,
        calibration=calibrations.get("", calibrations),
        safeguards=[
            f"{name}: {line}" if name else line
            for name, own in calibrations.items()
            for line in describe_calibration(own)
        ],
        weights=[member.predictor.learner.digest() for member in members],
        version=__version__,
    )
