"""The service as a process of its own, on loopback."""

import gc
import io
import re
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from helpers import PYVIL, write_dicom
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
