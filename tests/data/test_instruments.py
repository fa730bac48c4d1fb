"""Deep, many-banded and stacked images, as instruments write them."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import TINY
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import pyvil
from pyvil.data import Reading, load_inputs, read_image
from pyvil.data.audit import find_unreadable, prepare

imagecodecs = pytest.importorskip("imagecodecs")

LEVELS = np.random.default_rng(0).integers(256, size=(20, 24, 6), dtype=np.uint8)


def write_tiff(path, values, planar=False, **options):
    colours = "rgb" if values.ndim == 3 else "minisblack"
    if planar and values.ndim == 3:
        values, options["planarconfig"] = values.transpose(2, 0, 1), "separate"
    tifffile.imwrite(path, values, photometric=colours, **options)


WRITERS = {
    "a.tif": write_tiff,
    "planar.tif": lambda p, v: write_tiff(p, v, planar=True),
    "tiled.tif": lambda p, v: write_tiff(p, v, tile=(16, 16), compression="zlib"),
    "both.tif": lambda p, v: write_tiff(p, v, planar=True, tile=(16, 16), compression="lzw"),
    "strips.tif": lambda p, v: write_tiff(p, v, rowsperstrip=3, compression="lzw", predictor=True),
    "motorola.tif": lambda p, v: write_tiff(p, v, byteorder=">", bigtiff=True),
    "zstd.tif": lambda p, v: write_tiff(p, v, compression="zstd"),
    "no extension": write_tiff,
    "a.npy": np.save,
    "first.npy": lambda p, v: np.save(p, np.moveaxis(np.atleast_3d(v), 2, 0)),
    "fortran.npy": lambda p, v: np.save(p, np.asfortranarray(v, v.dtype.newbyteorder(">"))),
    "a.png": lambda p, v: p.write_bytes(imagecodecs.png_encode(v)),
}
# For each type: the value of black, and the step between grey levels.
UNITS = {"u1": (0, 1), "u2": (7800, 2), "i2": (-1000, 8), "i4": (10**9, 1), "f4": (-5, 0.25)}


def seen(source, **options):
    data = load_inputs(source)
    return np.asarray(Reading.fit(data, **options).apply(data).examples[0].content())


@settings(max_examples=15)
@given(
    st.integers(0, 10**6),
    st.sampled_from(sorted(UNITS)),
    st.tuples(st.integers(5, 40), st.integers(5, 40)),
    st.sampled_from([(), (3,)]),
)
def test_an_array_reads_back_the_same_from_each_format_and_layout(seed, kind, size, colours):
    levels = np.random.default_rng(seed).integers(256, size=size + colours)
    black, step = UNITS[kind]
    values, intensity = (black + step * levels).astype(kind), f"{black}:{black + 255 * step}"
    expected = np.broadcast_to(np.atleast_3d(levels), (*size, 3))
    assert np.array_equal(seen([values], intensity=intensity), expected)
    with tempfile.TemporaryDirectory() as folder:
        for name, write in WRITERS.items():
            if name != "a.png" or kind[0] == "u":
                write(path := Path(folder, name), values)
                assert np.array_equal(seen(path, intensity=intensity), expected), name


def write_levels(root, suffix, levels, noise, count=12):
    """Three sites, and two classes that differ only in level."""
    rng = np.random.default_rng(0)
    for offset, site in enumerate("abc"):
        for label, level in zip(("cool", "warm"), levels):
            (root / site / label).mkdir(parents=True)
            for index in range(count):
                values = rng.normal(level + offset * noise / 3, noise, (16, 16))
                values = values.astype(np.uint16 if suffix == "png" else np.float32)
                Image.fromarray(values).save(root / site / label / f"{index}.{suffix}")
    return pyvil.load_data(root)


@pytest.mark.parametrize(
    ("suffix", "levels", "noise"), [("png", (7950, 8000), 10), ("tif", (20, 35), 1)]
)
def test_classes_that_differ_only_in_level_are_told_apart_at_a_new_site(
    tmp_path, suffix, levels, noise
):
    data = write_levels(tmp_path / "data", suffix, levels, noise)
    trained = pyvil.train(data, "erm", "c", **TINY)
    run = pyvil.load(pyvil.refine(trained, method="continue", steps=1).save(tmp_path / "run"))
    data["c"].table[["path"]].to_csv(site := tmp_path / "site.csv", index=False)
    assert np.allclose(run.predict(site).probs, run.predictions["c"].probs, atol=1e-5)
    assert len(run.embed(tmp_path / "data" / "c")) == 24
    assert pyvil.adapt(run, site).predict(data["c"]).metrics()["accuracy"] > 0.9
    with pytest.warns(pyvil.PyvilWarning, match="outside the intensity mapping"):
        run.predict(Image.fromarray(np.full((16, 16), 60_000, np.float32)))
    assert run.predictions["c"].metrics()["accuracy"] > 0.95


def test_the_mapping_comes_from_the_sources_alone_and_a_site_outside_it_is_warned_of(tmp_path):
    data = write_levels(tmp_path, "png", (1000, 3000), 200, count=3)
    _, reading = prepare(data, ["c"])
    assert 0 <= reading.intensity[0] < 600 < 3500 < reading.intensity[1] < 4095
    assert Reading.fit(data["a", "b"].select(range(11, -1, -1))) == reading
    assert Reading.from_dict(json.loads(json.dumps(reading.to_dict()))) == reading
    assert len(np.unique([example.content() for example in reading.apply(data).examples])) > 150
    assert reading.outliers(data) == []
    for file in tmp_path.glob("c/*/*"):
        Image.fromarray(np.asarray(Image.open(file)) * 8).save(file)
    with pytest.warns(pyvil.PyvilWarning, match="c: its values .* fall outside"):
        assert prepare(pyvil.load_data(tmp_path), ["c"])[1] == reading
    with pytest.warns(pyvil.PyvilWarning, match="nearly one grey"):
        Reading(intensity=(0, 10**6)).warn_of_outliers(data["a"])


@pytest.mark.parametrize("name", ["a.png", "a.npy"])
def test_8_bit_images_among_deep_ones_are_warned_of(tmp_path, name):
    WRITERS[name](tmp_path / name, LEVELS[..., :3].copy())
    with pytest.warns(pyvil.PyvilWarning, match="8-bit .* pass by the intensity mapping, 7800"):
        Reading(intensity=(7800, 8300)).warn_of_outliers(load_inputs(tmp_path))
    assert Reading.fit(load_inputs(tmp_path)).outliers(load_inputs(tmp_path)) == []


def test_dead_pixels_and_missing_values_do_not_spoil_the_mapping(tmp_path):
    values = np.random.default_rng(0).uniform(20, 30, (40, 40)).astype(np.float32)
    values[:10], values[10], values[11, :2] = -9999, np.nan, (0, 6e4)
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-9999")])
    assert Reading.fit(load_inputs(tmp_path)).intensity == pytest.approx((19, 31), abs=0.2)
    assert not seen(tmp_path)[:11].any()


def test_a_key_differs_from_the_digest_only_where_the_reading_matters(tree, tmp_path):
    plain = pyvil.load_data(tree)
    assert Reading.fit(plain).intensity is None
    assert all(e.key == e.digest for e in Reading(intensity=(1, 2)).apply(plain).examples)
    np.save(tmp_path / "a.npy", deep := LEVELS[..., 0].astype(np.uint16) + 7800)
    data = load_inputs([tmp_path, Image.fromarray(deep), Image.fromarray(deep ^ 1)])
    first = Reading.fit(data).apply(data)
    second, back = Reading(intensity=(0, 9)).apply(first), Reading().apply(first)
    assert len({e.key for bound in (first, second) for e in bound.examples}) == 6
    assert [e.key for e in back.examples] == [e.key for e in Reading().apply(data).examples]
    assert len(np.unique(back.examples[1].content())) == 2
    with pytest.warns(pyvil.PyvilWarning, match="sources needed no intensity mapping"):
        Reading.fit(plain).warn_of_outliers(data)


@pytest.mark.parametrize("name", ["a.tif", "planar.tif", "a.npy"])
def test_a_fourth_band_is_not_taken_as_transparency(tmp_path, name):
    WRITERS[name](tmp_path / name, LEVELS[..., :4])
    with pytest.raises(pyvil.PyvilError, match=f"{name}: it has 4 bands.*--bands 1,2,3"):
        seen(tmp_path)
    assert np.array_equal(seen(tmp_path, bands="4,1,2"), LEVELS[..., [3, 0, 1]])
    on_white = 255 - (255 - LEVELS[..., :3]) * (LEVELS[..., 3:4] / 255)
    assert np.abs(seen(tmp_path, bands="rgba") - on_white).max() <= 1
    with pytest.raises(pyvil.PyvilError, match="asks for 5"):
        seen(tmp_path, bands=5)
    drawing = np.dstack([0 * LEVELS[..., :3], (LEVELS[..., 3] > 99) * np.uint8(255)])
    WRITERS[name](tmp_path / name, drawing)
    assert (seen(tmp_path) == 255 - drawing[..., 3:]).all()


@pytest.mark.parametrize(
    "write",
    [
        lambda p, v: tifffile.imwrite(p, v, photometric="minisblack", planarconfig="contig"),
        lambda p, v: tifffile.imwrite(p, v.transpose(2, 0, 1), imagej=True),
        lambda p, v: tifffile.imwrite(p, v.transpose(2, 0, 1)),
        lambda p, v: tifffile.imwrite(p, v),
    ],
)
def test_bands_are_chosen_wherever_the_file_keeps_them(tmp_path, write):
    write(tmp_path / "a.tif", LEVELS)
    assert np.array_equal(seen(tmp_path, bands="6,1,3"), LEVELS[..., [5, 0, 2]])
    assert (seen(tmp_path, bands=2) == LEVELS[..., 1:2]).all()


@pytest.mark.parametrize("name", ["pages.tif", "appended.tif", "volume.npy"])
def test_a_stack_is_refused_by_name_unless_a_frame_is_chosen(tmp_path, name, empty_cache):
    path, frames = tmp_path / name, LEVELS.transpose(2, 0, 1)
    if name == "appended.tif":
        for frame in frames:
            tifffile.imwrite(path, frame, append=True)
    else:
        (np.save if name == "volume.npy" else tifffile.imwrite)(path, frames)
    assert (seen(path, frame=5) == LEVELS[..., 4:5]).all()
    data = load_inputs(path)
    assert find_unreadable(Reading(frame=5).apply(data))[1] == []
    for reading, reason in [(Reading.fit(data), "stack of 6 frames"), (Reading(frame=7), "is 7")]:
        (problem,) = find_unreadable(reading.apply(data))[1]
        assert problem.path == str(path)
        assert reason in problem.reason


def test_orientation_and_white_is_zero(tmp_path):
    turned = 65535 - np.rot90(LEVELS[..., 0]).astype(np.uint16) * 257
    options = {"photometric": "miniswhite", "extratags": [(274, "H", 1, 6)]}
    tifffile.imwrite(tmp_path / "a.tif", turned, **options)
    assert (np.asarray(read_image(tmp_path / "a.tif")) == LEVELS[..., :1]).all()


@pytest.mark.parametrize(
    ("shape", "limit"),
    [
        ((15_000, 14_000), "200 megapixels"),
        ((900, 512, 512), "200 megapixels"),
        ((10_000, 10_000, 9), "800 million values"),
    ],
)
def test_limits_are_checked_from_the_header(tmp_path, shape, limit):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.int16, shape)  # Sparse files.
    tifffile.imwrite(
        tmp_path / "a.tif",
        shape=shape,
        dtype=np.int16,
        **({"planarconfig": "contig"} if shape[-1] == 9 else {}),
    )
    for file in tmp_path.iterdir():
        with pytest.raises(pyvil.PyvilError, match=f"{file.name}.*limit of {limit}"):
            Reading(bands=(1,), frame=1 if shape[0] == 900 else None).read(file)
        file.unlink()


@pytest.mark.parametrize(
    "array",
    [np.zeros(5), np.full((8, 8), np.nan), np.zeros((8, 8), complex), np.full((8, 8), None)],
)
def test_an_array_that_is_no_picture_is_named(tmp_path, array):
    np.save(tmp_path / "odd.npy", array)
    with pytest.raises(pyvil.PyvilError, match=r"odd\.npy"):
        read_image(tmp_path / "odd.npy")


def test_a_missing_codec_names_the_extra(tmp_path, monkeypatch):
    WRITERS["a.png"](tmp_path / "a.png", LEVELS[..., :3].astype(np.uint16))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(pyvil.PyvilError, match=r"\[codecs\] extra"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    "setting",
    ["intensity=9:1", "intensity=0:inf", "intensity=5", "bands=0", "bands=1,2", "frame=0"],
)
def test_a_bad_setting_is_named(tree, cli, setting):
    result = cli("data", tree, f"--{setting}")
    assert result.status == 2
    assert "{} is '{}'".format(*setting.split("=")) in result.err


def test_the_command_shows_the_mapping_and_draws_the_sheet(tmp_path, cli):
    root, sheet = tmp_path / "data", tmp_path / "sheet.png"
    write_levels(root, "png", (7900, 8200), 20, count=2)
    result = cli("data", root, "--intensity", "7800:8300", "--sheet", sheet)
    assert "from 7800 (black) to 8300 (white)" in result.out
    greys = np.bincount(np.asarray(Image.open(sheet).convert("L")).ravel())
    assert min(greys[41:66].sum(), greys[194:219].sum()) > 3 * 96 * 96
    before = (root / "a/cool/0.png").read_bytes()
    assert cli("data", root, "--sheet", root / "a/cool/0.png").status == 2
    assert (root / "a/cool/0.png").read_bytes() == before


def test_a_sheet_of_many_domains_and_classes_is_bounded():
    labels, domains = np.divmod(np.arange(40 * 50), 40)
    data = pyvil.load_data(np.zeros((2000, 2, 2), np.uint8), labels=labels, domains=domains)
    ax = pyvil.plots.contact_sheet(data, image_size=8)
    assert (len(ax.get_yticks()), len(ax.get_xticks())) == (32, 14)
    assert "32 of 40 domains; the first 14 of 50 classes" in ax.get_xlabel()
