"""Downloads, against a server on loopback that stands in for every host."""

import gzip
import hashlib
import io
import json
import struct
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import pyvil

pytestmark = pytest.mark.filterwarnings("ignore:this copy of")
JPEG = io.BytesIO()
Image.new("RGB", (4, 4)).save(JPEG, "jpeg")
JPEG = JPEG.getvalue()
VLCS = {
    f"VLCS/{d}/full/{c}/0.jpg": JPEG
    for d in ["Caltech101", "LabelMe", "SUN09", "VOC2007"]
    for c in "abcde"
}


@pytest.fixture
def server():
    """Maps the last part of a path to a body, or to ``(status, type, body, stated length)``."""
    replies = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = replies.get(self.path.rpartition("/")[2], (404, "text/plain", b"", 0))
            status, kind, body, length = (
                reply if isinstance(reply, tuple) else (200, "binary", reply, len(reply))
            )
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{httpd.server_port}", replies
        httpd.shutdown()


def tar(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, body in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(body, str):
                member.type, member.linkname, body = tarfile.SYMTYPE, body, b""
            member.size = len(body)
            archive.addfile(member, io.BytesIO(body))
    return content.getvalue()


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, body in files.items():
            archive.writestr(name, body)
    return content.getvalue()


def shard(domains, classes, names=None):
    rows = [
        {"image": {"bytes": JPEG, "path": None}, "domain": d, "label": c}
        for d in domains
        for c in range(classes)
    ]
    described = (
        {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
        if names
        else None
    )
    content = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(described), content)
    return content.getvalue()


def visible(folder):
    return [path.name for path in folder.glob("[!.]*")]


def test_an_archive_is_laid_out_once(server, tmp_path, cli):
    url, replies = server
    replies["VLCS.tar.gz"] = tar(VLCS)
    result = cli("download", "vlcs", tmp_path, "--mirror", url)
    assert result.out == f"vlcs:{tmp_path}\n"
    assert "the papers count 10,729" in result.err
    assert (tmp_path / "VLCS/SUN09/e/0.jpg").read_bytes() == JPEG
    assert len(list(tmp_path.iterdir())) == 1
    replies.clear()
    assert len(pyvil.load_data(pyvil.download("vlcs", tmp_path, mirror=url))) == 20


def test_parquet_shards_are_listed_checked_and_laid_out(server, tmp_path):
    url, replies = server
    names = [f"class {index}" for index in range(65)]
    shards = {
        "0.parquet": shard(["Art", "Clipart"], 65, names),
        "1.parquet": shard(["Product", "Real World"], 65, names),
    }
    files = [
        {"path": f"data/{name}", "lfs": {"oid": hashlib.sha256(body).hexdigest()}}
        for name, body in shards.items()
    ]
    replies |= shards | {"data": json.dumps(files).encode()}
    data = pyvil.load_data(pyvil.download("office-home", tmp_path, mirror=url))
    assert data.classes == names
    assert data.domains == ["Art", "Clipart", "Product", "Real World"]


def test_camera_traps_are_sorted_by_location_and_class(server, tmp_path):
    url, replies = server
    kinds = [
        "bird",
        "bobcat",
        "cat",
        "coyote",
        "dog",
        "empty",
        "opossum",
        "rabbit",
        "raccoon",
        "squirrel",
        "car",
    ]
    images = [
        {"id": f"{p}-{k}", "file_name": f"{p}-{k}.jpg", "location": p}
        for p in (38, 43, 46, 100, 7)
        for k in range(11)
    ]
    coco = {
        "images": images,
        "categories": [{"id": k, "name": name} for k, name in enumerate(kinds)],
        "annotations": 2
        * [{"image_id": i["id"], "category_id": int(i["id"].split("-")[1])} for i in images],
    }
    replies["eccv_18_all_images_sm.tar.gz"] = tar(
        {f"all/{image['file_name']}": JPEG for image in images}
    )
    replies["eccv_18_annotations.tar.gz"] = tar({"notes/train.json": json.dumps(coco).encode()})
    data = pyvil.load_data(pyvil.download("terra-incognita", tmp_path, mirror=url))
    assert len(data) == 40
    assert (tmp_path / "terra_incognita/location_43/dog/43-4.jpg").exists()


WHOLE = tar(VLCS)


@pytest.mark.parametrize(
    ("name", "reply", "cause"),
    [
        ("vlcs", (403, "text/plain", b"", 0), "403"),
        ("vlcs", (200, "text/html", b"<html>", 6), "web page"),
        ("vlcs", b"<html>", "not a whole zip or tar"),
        ("vlcs", (200, "binary", WHOLE[:200], len(WHOLE)), "IncompleteRead"),
        ("vlcs", WHOLE[: len(WHOLE) * 3 // 4], "cannot unpack"),
        ("vlcs", tar(dict(list(VLCS.items())[:15])), "give 3 and 5"),
        ("pacs", shard("abcd", 7), "SHA256"),
        ("rotated-mnist", b"wrong", "MD5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_download_gives_manual_steps_and_leaves_nothing_half_built(
    server, tmp_path, cli, name, reply, cause
):
    url, replies = server
    replies |= dict.fromkeys(
        ["VLCS.tar.gz", "train-00000-of-00001.parquet", "train-images-idx3-ubyte.gz"], reply
    )
    result = cli("download", name, tmp_path, "--mirror", url)
    assert result.status == 2
    assert cause in result.err
    assert "--archive" in result.err
    assert not visible(tmp_path)
    replies["VLCS.tar.gz"] = WHOLE
    assert cli("download", "vlcs", tmp_path, "--mirror", url).status == 0


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [("vlcs", "a.zip", zipped(VLCS)), ("pacs", "a.parquet", shard("abcd", 7))],
    ids=["zip", "parquet"],
)
def test_a_local_archive_is_accepted(tmp_path, name, file, content):
    (tmp_path / file).write_bytes(content)
    data = pyvil.load_data(pyvil.download(name, tmp_path / "data", archives=[tmp_path / file]))
    assert len(data.domains) == 4
    assert ("giraffe" in data.classes) == (name == "pacs")
    assert (tmp_path / file).exists()


ESCAPE = "../../../../escaped"


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.tar.gz", tar(VLCS | {ESCAPE: b"x"})),
        ("a.tar.gz", tar({"link": "../../../..", "link/escaped": b"x"})),
        ("a.zip", zipped(VLCS | {ESCAPE: b"x"})),
        ("a.parquet", shard([ESCAPE], 1, ["a"])),
    ],
    ids=["tar", "link", "zip", "parquet"],
)
def test_an_archive_never_writes_outside_its_folder(tmp_path, file, content):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(pyvil.PyvilError, match=r"outside|plain"):
        pyvil.download("vlcs", tmp_path / "data", archives=[tmp_path / file])
    assert not list(tmp_path.rglob("escaped"))
    assert not visible(tmp_path / "data")


def test_a_rotated_set_holds_out_0_and_90_degrees_of_other_images(tmp_path):
    files = []
    for part, count in [("train", 30), ("t10k", 20)]:
        images = np.random.default_rng(count).integers(256, size=(count, 8, 8), dtype=np.uint8)
        for kind, array in [
            ("images-idx3", images),
            ("labels-idx1", np.arange(count, dtype=np.uint8) % 10),
        ]:
            files.append(tmp_path / f"{part}-{kind}-ubyte.gz")
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            files[-1].write_bytes(gzip.compress(header + array.tobytes()))
    data = pyvil.load_data(pyvil.download("rotated-mnist", tmp_path / "data", archives=files))
    assert data.counts().sum(axis=1).to_dict() == {"0": 20, "90": 20} | dict.fromkeys(
        ["15", "30", "45", "60", "75"], 30
    )
    assert (np.asarray(data["90"].examples[0].content())[..., 0] == np.rot90(images[0])).all()
    assert [
        job.holdout
        for job in pyvil.sweep(data, "nowhere", methods="erm", seeds=1, dry_run=True).jobs
    ] == [["0", "90"]]
