"""The loader gives the picture that a viewer shows."""

import base64
import json
import re
import struct
import zlib

import numpy as np
import pytest
from helpers import TINY, chromium, flags, shared
from PIL import Image

import pyvil
from pyvil.data import read_image
from pyvil.data.decoding.file_types import SUFFIXES

RAMP = np.tile(np.linspace(0, 255, 32).round().astype(np.uint8), (16, 1))


def pixels(path):
    return np.asarray(read_image(path)).astype(int)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.png", "P", {}),
        ("a.png", "LA", {}),
        ("a.jpg", "CMYK", {"quality": 95}),
        ("a.jpg", "RGB", {"progressive": True}),
        ("a.webp", "RGB", {"lossless": True}),
        ("a.bmp", "RGB", {}),
        ("a.gif", "L", {}),
        ("a.tif", "CMYK", {}),
    ],
)
def test_modes_and_formats(tmp_path, name, mode, options):
    Image.fromarray(RAMP).convert(mode).save(tmp_path / name, **options)
    assert np.abs(pixels(tmp_path / name) - RAMP[..., None]).max() <= 4


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", RAMP.astype(np.uint16) * 257),
        ("a.tif", RAMP.astype(np.uint16) * 257),
        ("a.tif", (RAMP.astype(np.uint16) * 257).astype(">u2")),
        ("a.tif", RAMP / np.float32(255)),
        ("a.tif", RAMP.astype(np.int32) * 8 - 1000),
    ],
)
def test_deep_greyscale_is_scaled_not_clipped(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    assert (pixels(tmp_path / name) == RAMP[..., None]).all()


def test_one_bit_images_and_a_black_drawing_on_a_clear_background(tmp_path):
    Image.fromarray(RAMP > 127).save(tmp_path / "bits.png")
    assert (pixels(tmp_path / "bits.png") == 255 * (RAMP > 127)[..., None]).all()
    Image.fromarray(np.dstack([0 * RAMP] * 3 + [RAMP])).save(tmp_path / "drawing.png")
    assert (pixels(tmp_path / "drawing.png") == 255 - RAMP[..., None]).all()


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_rotation(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RAMP)).save(tmp_path / name, exif=exif)
    assert (pixels(tmp_path / name) == RAMP[..., None]).all()


SAMPLE_EACH_IMAGE = """<script>
function sample(image) {
  const [w, h] = [image.naturalWidth, image.naturalHeight];
  const canvas = new OffscreenCanvas(w, h).getContext("2d");
  canvas.fillStyle = "white";
  canvas.fillRect(0, 0, w, h);
  canvas.drawImage(image, 0, 0);
  const all = canvas.getImageData(0, 0, w, h).data;
  const grid = [...Array(1024).keys()].map(k => ((k >> 5) * h >> 5) * w + ((k % 32) * w >> 5));
  return [h, w, grid.map(at => [...all.slice(4 * at, 4 * at + 3)])];
}
onload = () => document.body.textContent = JSON.stringify([...document.images].map(sample));
</script>"""


def without_gamma(png):
    """pyvil takes pixel values as sRGB whatever a gAMA chunk says; a browser does not."""
    return re.sub(rb"\x00\x00\x00\x04gAMA.{8}", b"", png, count=1, flags=re.DOTALL)


def test_the_format_corpus_reads_as_chromium_shows_it(tmp_path):
    files = sorted(f for f in shared("data/image-formats").rglob("*") if f.suffix in SUFFIXES)
    assert len(files) == 184
    sources = [base64.b64encode(without_gamma(file.read_bytes())).decode() for file in files]
    (tmp_path / "page.html").write_text(
        "".join(f'<img src="data:image/png;base64,{source}">' for source in sources)
        + SAMPLE_EACH_IMAGE
    )
    dom = chromium(tmp_path, "--dump-dom", (tmp_path / "page.html").as_uri())
    errors = {}
    for file, (height, width, shown) in zip(
        files, json.loads(re.search(r"\[\[.*\]\]", dom)[0]), strict=True
    ):
        ours = pixels(file)
        assert ours.shape == (height, width, 3), file.name
        sampled = ours[np.arange(32) * height // 32][:, np.arange(32) * width // 32]
        errors[file.name] = np.abs(sampled.reshape(-1, 3) - shown).mean()
    # Of 255. Colour engines differ a little in how they render CMYK.
    assert {name: error for name, error in errors.items() if error > 4} == {}


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n\0\0\0\r"
        + chunk
        + struct.pack(">I", zlib.crc32(chunk))
        + b"\0\0\0\0IDAT"
    )


def test_the_size_limit_is_ours_and_not_pillows(tmp_path):
    (tmp_path / "over.png").write_bytes(png_header(15_000, 14_000))
    with pytest.raises(pyvil.PyvilError, match="limit of 200 megapixels"):
        read_image(tmp_path / "over.png")
    Image.new("1", (14_000, 14_000)).save(tmp_path / "under.png")
    assert read_image(tmp_path / "under.png").size == (14_000, 14_000)


def test_unreadable_files_are_named_skipped_when_asked_and_do_not_stop_predict(
    own_tree, tmp_path, cli
):
    whole = (own_tree / "art" / "bars" / "0.png").read_bytes()
    broken = {
        "cut.png": whole[: len(whole) // 2],
        "empty.jpg": b"",
        "page.jpg": b"<html>",
        "phone.heic": b"ftyp",
    }
    for name, content in broken.items():
        (own_tree / "art" / "bars" / name).write_bytes(content)
    command = ["train", own_tree, "--out", tmp_path / "run", *flags(**TINY)]
    refused = cli(*command)
    assert refused.status == 2
    assert all(name in refused.err for name in broken)
    assert not (tmp_path / "run").exists()
    skipped = cli(*command, "--skip-unreadable")
    assert skipped.status == 0
    assert "skipping 4 unreadable" in skipped.err
    assert len(json.loads(cli("data", own_tree, "--json").out)["problems"]) == 4
    predicted = cli("predict", tmp_path / "run", own_tree / "art")
    assert predicted.status == 1
    assert len(predicted.out.splitlines()) == 31
    assert "cut.png" in predicted.err
