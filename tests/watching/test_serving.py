"""The service as a process of its own, on loopback."""

import gc
import io
import re
import signal
import subprocess
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from helpers import PYVIL, wait_for, write_dicom
from PIL import Image

import pyvil

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
TOKEN = "open-sesame"


@pytest.fixture(scope="module")
def run(trained, tree, tmp_path_factory):
    return pyvil.calibrate(trained("vil"), tree / "sketch", out=tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def client(run):
    command = [*PYVIL, "serve", run.path, "--port", "0", "--token", TOKEN, "--max-upload", "0.2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            headers = {"Authorization": f"Bearer {TOKEN}"}
            with httpx.Client(
                base_url=address, headers=headers, timeout=60, trust_env=False
            ) as own:
                yield own
        finally:
            server.send_signal(signal.SIGTERM)


def test_eight_clients_at_once_get_the_rows_of_predict(client, run, tree, cli):
    expected = pd.read_csv(io.StringIO(cli("predict", run.path, tree / "art").out))

    def post(path):
        with open(path, "rb") as file:  # noqa: PTH123
            return client.post("/predict", files={"image": (path, file)}).raise_for_status().json()

    with ThreadPoolExecutor(8) as pool:
        found = pd.DataFrame(pool.map(post, expected["path"]))
    assert [f'["{name}"]' for (name,) in found.pop("prediction_set")] == list(
        expected.pop("prediction_set")
    )
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)


def test_several_images_get_a_row_each(client, tree, tmp_path):
    good = ("image", ("<b>.png", (tree / "art" / "bars" / "0.png").read_bytes()))
    dicom = write_dicom(tmp_path / "x.dcm", np.arange(256, dtype=np.uint8).reshape(16, 16))
    files, junk = [good, ("image", dicom.read_bytes())], ("image", ("junk.png", b"<html>"))
    rows = client.post("/predict", files=files).json()
    assert [row["path"] for row in rows] == ["<b>.png", "upload"]
    first, second = client.post("/predict/batch", files=[junk, good]).json()
    assert "unreadable" in first["error"] and second["prediction"] == "bars"


def test_bad_uploads_get_their_cause_and_the_service_lives_on(client, tree):
    file = tree / "art" / "bars" / "0.png"
    head = b'--b\r\nContent-Disposition: form-data; name="image"; filename="x"\r\n\r\n'
    unsized = {
        "content": iter([head, b"0" * 300_000, b"\r\n--b--\r\n"]),
        "headers": {"Content-Type": "multipart/form-data; boundary=b"},
    }
    for request, status, cause in [
        ({"files": {"image": b""}}, 422, "unreadable"),
        ({"files": {"image": file.read_bytes()[:200]}}, 422, "unreadable"),
        ({"files": {"image": (str(file), f"path\n{file}".encode())}}, 422, "unreadable"),
        ({"data": {"image": str(file)}}, 422, "the image itself"),
        ({"json": {"image": str(file)}}, 422, "the image itself"),
        ({"files": {"image": b"0" * 300_000}}, 413, "0.2 MB"),
        (unsized, 413, "0.2 MB"),
        ({"files": [("image", b"0")] * 65}, 413, "at most 64"),
    ]:
        response = client.post("/predict", **request)
        assert (response.status_code, cause in response.json()["detail"]) == (status, True)
        assert "/tmp/tmp" not in response.text
    assert client.post("/predict", files={"image": file.read_bytes()}).status_code == 200


def test_only_the_health_check_and_the_page_need_no_token(client, run):
    wrong = {"headers": {"Authorization": "Bearer guess"}}
    assert client.get("/health", **wrong).json() == {"status": "ok"}
    assert client.get("/run", **wrong).status_code == 401
    assert client.post("/predict", files={"image": b"0"}, **wrong).status_code == 401
    facts = client.get("/run")
    assert facts.json()["classes"] == run.classes and str(run.path.parent) not in facts.text


def test_the_openapi_page_needs_no_other_host(client, browser):
    page, home, elsewhere = browser.new_page(), str(client.base_url), []
    page.route(lambda url: not url.startswith(home), lambda r: (elsewhere.append(r), r.abort()))
    page.goto(home)
    page.get_by_text("/predict", exact=True).first.click()
    page.get_by_text("Try it out").click()
    page.wait_for_selector("input[type=file], .json-schema-form-item-add")
    assert page.get_by_text("Authorize").count() and elsewhere == []


def test_without_a_token_it_serves_only_this_machine(run, cli, monkeypatch):
    monkeypatch.delenv("PYVIL_TOKEN", raising=False)
    monkeypatch.setattr("socket.create_server", None)  # It is refused before anything is bound.
    assert "PYVIL_TOKEN" in cli("serve", run.path, "--host", "0.0.0.0").err
    with TestClient(pyvil.create_app(run), "http://localhost") as own:
        assert own.get("/run").status_code == 200
        assert own.get("/run", headers={"Host": "renamed.invalid"}).status_code == 400


def test_no_upload_outlives_its_request(trained, tree, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    pixels = np.asarray(Image.open(next(tree.rglob("*.png"))))
    content = write_dicom(tmp_path / "x.dcm", pixels, "RGB", PatientName="MADE^UP").read_bytes()
    client = TestClient(pyvil.create_app(trained("erm")), base_url="http://localhost")
    gc.disable()  # An idle service may not collect for hours.
    try:
        uploads = [("image", content), ("image", content[:-200])]
        first, second = client.post("/predict/batch", files=uploads).json()
        assert "prediction" in first and str(scratch) not in second["error"]
        assert not [file for file in scratch.iterdir() if file.is_file()]
    finally:
        gc.enable()


def local(run, **options):
    return TestClient(pyvil.create_app(run, **options), "http://localhost")


def encoded(*frames, kind="png"):
    first, *others = map(Image.fromarray, frames)
    first.save(content := io.BytesIO(), kind, save_all=bool(others), append_images=others)
    return "image", content.getvalue()


def test_every_answer_fits_the_schema_and_no_other_does(client, trained, tree):
    good, junk = ("image", (tree / "art" / "bars" / "0.png").read_bytes()), ("image", b"0")
    requests = [
        ("get", path, {"headers": headers})
        for path in ("/run", "/health")
        for headers in ({}, {"Authorization": "Bearer guess"})
    ] + [
        ("post", path, {"files": files})
        for path in ("/predict", "/predict/batch")
        for files in ([good], [good, good], [good, junk], [junk] * 65, [("other", b"0")])
    ]
    for own in (client, local(trained("erm"))):
        whole = own.get("/openapi.json").json()
        for method, path, request in requests:
            response = own.request(method, path, **request)
            described = whole["paths"][path][method]["responses"][str(response.status_code)]
            schema = described["content"]["application/json"]["schema"]
            check = jsonschema.Draft202012Validator(schema | {"components": whole["components"]})
            check.validate(response.json())
            assert not check.is_valid({"x": 1}) and not check.is_valid([{"x": 1}])
        row = own.post("/predict", files=[good]).json()
        assert whole["components"]["schemas"]["Row"]["required"] == [
            n for n in row if n != "warnings"
        ]


@pytest.mark.parametrize("sent", ["/cells", ""])
def test_behind_a_prefix_that_the_proxy_keeps_or_strips(run, sent):
    own = local(run, token=TOKEN, root_path="cells/")
    script = re.search(r'src="/cells(/[^"]+)', own.get(f"{sent}/docs").text)[1]
    for path in ("/health", "/openapi.json", script):
        assert own.get(sent + path).status_code == own.head(sent + path).status_code == 200
    assert own.get(f"{sent}/run").status_code == own.head(f"{sent}/run").status_code == 401


def test_head_has_the_headers_of_get_and_no_body(client):
    head, get = client.head("/health"), client.get("/health")
    assert (head.status_code, head.content) == (200, b"")
    assert head.headers["content-length"] == get.headers["content-length"]


def test_the_answer_has_the_warnings_of_predict(trained):
    run, rng = trained("erm"), np.random.default_rng(0)
    pale = [encoded(rng.integers(200, 255, (16, 16, 3), "u1")) for _ in range(20)]
    for files in (pale, [encoded(rng.integers(0, 4096, (16, 16), "u2"))]):
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always", pyvil.PyvilWarning)
            run.predict([content for _, content in files])
        for row in local(run).post("/predict/batch", files=files).json():
            assert row["warnings"] == [str(each.message) for each in given]


def test_no_message_advises_a_flag(client):
    stack = encoded(*np.random.default_rng(0).integers(0, 255, (5, 16, 16), "u1"), kind="tiff")
    detail = client.post("/predict", files=[stack]).json()["detail"]
    assert "5 frames; send one" in detail and "--" not in detail


def test_the_access_log_names_nothing_that_a_client_wrote(run, caplog):
    with caplog.at_level("INFO", "pyvil.service"):
        own = local(run)
        own.post("/predict?patient=Doe", files={"image": ("Doe.png", b"0")})
        own.get("/Doe.png")
    lines = [record.message for record in caplog.records if record.name == "pyvil.service"]
    assert [line.split()[1:4] for line in lines] == [
        ["POST", "/predict", "422"],
        ["GET", "-", "404"],
    ]
    assert "Doe" not in str(lines)


@pytest.mark.parametrize(
    "limit", ["guard.MOST_UPLOADS", "guard.MOST_FULL_UPLOADS", "routes.MOST_WAITING"]
)
def test_overload_is_refused_at_once_and_loses_nothing(run, tree, monkeypatch, limit):
    monkeypatch.setattr(f"pyvil.service.{limit}", 1)
    files = {"image": (tree / "art" / "bars" / "0.png").read_bytes()}
    entered, released, infer = threading.Event(), threading.Event(), pyvil.Run.infer

    def slowly(*arguments, **options):
        entered.set()
        released.wait(60)
        return infer(*arguments, **options)

    monkeypatch.setattr(pyvil.Run, "infer", slowly)
    with local(run, max_upload=0.0015) as own, ThreadPoolExecutor(1) as pool:
        first = pool.submit(own.post, "/predict", files=files)
        wait_for(entered.is_set, 30)
        refusal, health = own.post("/predict", files=files), own.get("/health")
        released.set()
        assert (refusal.status_code, refusal.headers["retry-after"], health.status_code) == (
            503,
            "1",
            200,
        )
        assert first.result().json() == own.post("/predict", files=files).raise_for_status().json()


def test_monitor_finds_in_the_log_what_it_finds_in_the_images(trained, tree, tmp_path, cli):
    run, files = trained("vil"), sorted((tree / "sketch").glob("*/*"))
    own = local(run, log=tmp_path / "log")
    for number, part in enumerate(np.array_split(files, 15)):
        uploads = [("image", ("Doe.png", file.read_bytes())) for file in part]
        own.post("/predict", files=uploads, data={"group": f"Doe {number}"}).raise_for_status()
    (log,) = (tmp_path / "log").iterdir()
    assert "Doe " not in log.read_text() and "Doe." not in log.read_text()
    table = pd.DataFrame({"path": files, "group": np.arange(30) // 2})
    found, expected = (
        pyvil.monitor(run, x, baseline=tree / "art").batches[0] for x in (log, table)
    )
    assert (found.images, found.independent, found.change) == (30, 15, expected.change)
    assert found.mix == pytest.approx(expected.mix, abs=0.1)
    assert "another run" in cli("monitor", trained("erm").path, log, "--baseline", tree / "art").err

    log.write_bytes(log.read_bytes()[:-20])
    own.post("/predict", files={"image": files[0].read_bytes()})
    with pytest.warns(pyvil.PyvilWarning, match="1 damaged"):
        assert pyvil.monitor(run, log, baseline=tree / "art").batches[0].images == 30


def test_a_log_that_cannot_be_written_is_refused_or_costs_no_answer(run, tree, tmp_path, caplog):
    own, file = local(run, log=(folder := tmp_path / "log")), tree / "art" / "bars" / "0.png"
    folder.rmdir()
    folder.touch()
    assert own.post("/predict", files={"image": file.read_bytes()}).status_code == 200
    assert "1 images are not in the log" in caplog.text
    with pytest.raises(pyvil.PyvilError, match="cannot keep a log"):
        local(run, log=folder)
