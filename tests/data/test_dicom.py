"""DICOM files give the picture that a viewer shows."""

from pathlib import Path

import helpers
import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import encaps, pixels, uid

import pyvil
from pyvil.data import Reading, load_inputs, load_site, read_image
from pyvil.data.splits import split_sources

STORED = np.arange(0, 4096, 16, dtype=np.uint16).reshape(16, 16)
SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


def write_dicom(path, values=STORED, colours="MONOCHROME2", **tags):
    return helpers.write_dicom(path, values, colours, **tags)


def grey(image):
    return np.asarray(image)[..., 0].astype(int)


@pytest.mark.parametrize("colours", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("enhanced", [False, True])
def test_rescale_window_and_inversion_follow_the_standard(tmp_path, colours, enhanced):
    rescale = {"RescaleSlope": 0.5, "RescaleIntercept": -1000}
    window = {"WindowCenter": [40, 500], "WindowWidth": [400, 2000]}
    tags = rescale | window
    if enhanced:
        group, first, second = (pydicom.Dataset() for _ in range(3))
        first.update(rescale), second.update(window)
        group.PixelValueTransformationSequence, group.FrameVOILUTSequence = [first], [second]
        tags = {"SharedFunctionalGroupsSequence": [group]}
    path = write_dicom(tmp_path / "IM0001", colours=colours, **tags)
    units = STORED * 0.5 - 1000
    windowed = ((units - 39.5) / 399 + 0.5).clip(0, 1)  # PS3.3 C.11.2.1.2.1
    given = Reading.fit(load_inputs(path), intensity="-1000:0")
    for picture, level in [(read_image(path), windowed), (given.read(path), units / 1000 + 1)]:
        expected = 255 * (1 - level if colours == "MONOCHROME1" else level).clip(0, 1)
        assert np.abs(grey(picture) - expected).max() <= 0.51


def test_files_without_a_window_share_one_mapping(tmp_path):
    dark, bright = (write_dicom(tmp_path / f"{n}.dcm", STORED // 4 + n) for n in (0, 2000))
    reading = Reading.fit(load_inputs(tmp_path))
    assert grey(reading.read(dark)).max() < 90 < 140 < grey(reading.read(bright)).min()


def test_the_patient_is_the_group_unless_all_have_one_id(tmp_path):
    for n in range(24):
        path = tmp_path / "ab"[n // 12] / "xy"[n % 2] / f"1.2.840.{n}"
        write_dicom(path, STORED + n % 16, PatientID=f"p{n // 2}")
    train, validation = split_sources(pyvil.load_data(tmp_path), 0.3, 0)
    assert len(set(train.table["group"])) + len(set(validation.table["group"])) == 12
    assert set(load_site(tmp_path / "a").table["group"]) == {f"p{n}" for n in range(6)}
    (tmp_path / "list.csv").write_text("path,label,domain,group\na/x/1.2.840.0,x,a,mine\n")
    assert pyvil.load_data(tmp_path / "list.csv").table["group"].tolist() == ["mine"]
    for path in tmp_path.glob("b/*/*"):
        write_dicom(path, PatientID="anonymous")
    with pytest.warns(pyvil.PyvilWarning, match="of b have one patient id"):
        assert set(pyvil.load_data(tmp_path)["b"].table["group"]) == {""}


def test_frames_and_the_size_limit(tmp_path):
    path = write_dicom(tmp_path / "cine.dcm", np.stack([STORED, STORED.T]))
    with pytest.raises(pyvil.PyvilError, match=r"cine\.dcm: it is a stack of 2 frames"):
        read_image(path)
    assert (grey(Reading((0, 4080), frame=2).read(path)) == STORED.T // 16).all()
    with pytest.raises(pyvil.PyvilError, match="limit of 200 megapixels"):
        read_image(write_dicom(path, Rows=20_000, Columns=20_000))


def displayed(path):
    """pydicom's own steps, stretched over the grey scale as matplotlib's imshow does."""
    dataset = pydicom.dcmread(path, force=True)
    dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    if dataset.file_meta.TransferSyntaxUID == uid.JPEGExtended12Bit and dataset.BitsStored == 12:
        # No plugin of pydicom that is installed here decodes these.
        values = imagecodecs.jpeg8_decode(next(encaps.generate_frames(dataset.PixelData)))
    else:
        values = pixels.pixel_array(dataset, index=0)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, dataset)
    elif values.ndim == 2:
        values = pixels.apply_voi_lut(pixels.apply_modality_lut(values, dataset), dataset)
        values = -1.0 * values if dataset.PhotometricInterpretation == "MONOCHROME1" else values
    return stretched(np.atleast_3d(values))


def stretched(values):
    values = values - float(values.min())
    return values / (values.max() or 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pydicoms_samples_match_what_it_displays_or_are_refused_by_name():
    matched = []
    for path in sorted(SAMPLES.glob("*.dcm")):
        try:
            ours = np.asarray(Reading(frame=1).read(path))
        except pyvil.PyvilError as error:
            assert path.name in str(error)
            with pytest.raises(Exception):  # noqa: B017 (pydicom cannot show it either)
                displayed(path)
        else:
            assert np.abs(stretched(ours) - displayed(path)).max() < 0.01, path.name
            matched.append(path.name)
    assert {"CT_small.dcm", "MR_small_RLE.dcm", "examples_palette.dcm"} < set(matched)
