"""TIFF and DICOM files, and folders, as the tools of imaging and remote sensing write them."""

import uuid
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from helpers import write_dicom, write_tree
from PIL import Image, ImageCms
from pydicom import uid
from pydicom.encaps import encapsulate

import pyvil
from pyvil.data import Reading, load_inputs, read_image

RAMP = np.array([[0, 1000, 2000, 3000, 4000]] * 2, np.uint16)
WINDOW, SHOWN = {"WindowCenter": 2000, "WindowWidth": 4000}, [0, 64, 128, 191, 255]


def first_row(image):
    return np.asarray(image)[0, :, 0].tolist()


def table(descriptor, entries, representation="US"):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", descriptor)
    item.add_new("LUTData", representation, entries)
    return [item]


@pytest.mark.parametrize(
    ("dtype", "text"),
    [("f4", "-3.4028234663852886e+38"), ("f4", "3.4e38"), ("i2", "32767"), ("i2", "-9999.0")],
)
def test_the_no_data_value_is_black_and_does_not_stretch_the_mapping(tmp_path, caplog, dtype, text):
    for level in (100, 300):
        values = np.full((16, 16), level, dtype)
        values[-3:] = float(text)
        tifffile.imwrite(tmp_path / f"{level}.tif", values, extratags=[(42113, "s", 0, text, True)])
    reading = Reading.fit(load_inputs(tmp_path))
    low, high = (np.asarray(reading.read(tmp_path / f"{n}.tif"))[..., 0] for n in (100, 300))
    assert low[0, 0] < 40 < 215 < high[0, 0]
    assert not high[-3:].any() and not caplog.text


def test_an_ome_file_that_names_its_siblings_gives_its_own_pixels(tmp_path):
    ids = [f"urn:uuid:{uuid.UUID(int=index)}" for index in range(3)]
    images = "".join(
        f'<Image ID="Image:{i}"><Pixels ID="Pixels:{i}" DimensionOrder="XYCZT" Type="uint8" '
        'SizeX="8" SizeY="8" SizeC="1" SizeZ="1" SizeT="1"><Channel SamplesPerPixel="1"/>'
        f'<TiffData IFD="0" PlaneCount="1"><UUID FileName="{i}.ome.tif">{each}</UUID></TiffData>'
        "</Pixels></Image>"
        for i, each in enumerate(ids)
    )
    paths = [tmp_path / f"{index}.ome.tif" for index in range(3)]
    for path, each, level in zip(paths, ids, (50, 130, 210)):
        xml = f'<?xml version="1.0"?><OME UUID="{each}">{images}</OME>'
        tifffile.imwrite(path, np.full((8, 8), level, np.uint8), description=xml, metadata=None)
    assert [first_row(read_image(path))[0] for path in paths] == [50, 130, 210]


def test_a_mask_page_is_no_frame(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(np.full((16, 16), 90, np.uint8), metadata=None)
        tiff.write(np.ones((16, 16), bool), subfiletype=4, photometric="mask", metadata=None)
    assert set(first_row(read_image(tmp_path / "a.tif"))) == {90}


def test_a_profile_applies_to_planar_tiff_and_colour_dicom(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"@@@@").replace(b"gXYZ", b"rXYZ").replace(b"@@@@", b"gXYZ")
    values = np.full((16, 16, 3), [180, 90, 140], np.uint8)
    planar = {"photometric": "rgb", "planarconfig": "separate", "iccprofile": swapped}
    tifffile.imwrite(tmp_path / "a.tif", values.transpose(2, 0, 1), **planar)
    write_dicom(tmp_path / "a.dcm", values, "RGB", ICCProfile=swapped)
    for name in ("a.tif", "a.dcm"):
        assert read_image(tmp_path / name).getpixel((0, 0)) == (90, 180, 140)


def test_a_huge_tile_is_refused_with_the_limit(tmp_path):
    values = np.zeros((16, 16), np.float32)
    tifffile.imwrite(tmp_path / "a.tif", values, tile=(16, 16), compression="zlib")
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+b") as tiff:
        for name in ("TileWidth", "TileLength"):
            tiff.pages[0].tags[name].overwrite(65520)
    with pytest.raises(pyvil.PyvilError, match=r"tile.*200"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    "tags",
    [
        WINDOW | {"RescaleSlope": None, "RescaleIntercept": None},
        WINDOW | {"VOILUTFunction": ""},
        WINDOW | {"VOILUTSequence": table(None, None, "OW")},
        {"RescaleSlope": 1e-4, "RescaleIntercept": 0, "WindowCenter": 0.2, "WindowWidth": 0.4},
    ],
)
def test_blank_or_odd_display_tags_give_the_picture(tmp_path, tags):
    assert first_row(read_image(write_dicom(tmp_path / "a.dcm", RAMP, **tags))) == SHOWN


@pytest.mark.parametrize("colours", ["MONOCHROME1", "MONOCHROME2"])
def test_an_inverse_presentation_inverts_once(tmp_path, colours):
    path = write_dicom(tmp_path / "a.dcm", RAMP, colours, PresentationLUTShape="INVERSE", **WINDOW)
    assert first_row(read_image(path)) == [255 - level for level in SHOWN]


def test_padding_is_no_data(tmp_path):
    values = np.tile(np.arange(0, 80, 5, dtype=np.int16), (16, 1))
    plain = write_dicom(tmp_path / "plain" / "a.dcm", values)
    values[-4:] = -2000
    padded = write_dicom(tmp_path / "padded" / "a.dcm", values, PixelPaddingValue=-2000)
    shown = [Reading.fit(load_inputs(path)).read(path) for path in (plain, padded)]
    assert first_row(shown[0]) == first_row(shown[1])


def test_lookup_tables_of_eight_bits(tmp_path):
    wide = table([4096, 0, 8], (np.arange(4096) >> 4).tolist())
    path = write_dicom(tmp_path / "a.dcm", RAMP, VOILUTSequence=wide)
    assert first_row(read_image(path)) == (RAMP[0] >> 4).tolist()
    for words in ("u1", "<u2"):
        palette = {}
        for colour in ("Red", "Green", "Blue"):
            name = f"{colour}PaletteColorLookupTable"
            palette[f"{name}Descriptor"] = [256, 0, 8]
            palette[f"{name}Data"] = np.arange(256, dtype=words).tobytes()
        path = write_dicom(tmp_path / "b.dcm", np.uint8([SHOWN] * 2), "PALETTE COLOR", **palette)
        assert first_row(read_image(path)) == SHOWN


def test_twelve_bit_jpeg(tmp_path):
    values = np.tile(np.arange(32, dtype=np.uint16) * 128, (32, 1))
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", values, **WINDOW))
    stream = imagecodecs.jpeg8_encode(values, level=95, bitspersample=12)
    dataset.PixelData = encapsulate([bytes(stream)])
    dataset["PixelData"].VR, dataset.file_meta.TransferSyntaxUID = "OB", uid.JPEGExtended12Bit
    dataset.save_as(tmp_path / "b.dcm")
    rows = [first_row(read_image(tmp_path / name)) for name in ("a.dcm", "b.dcm")]
    np.testing.assert_allclose(*rows, atol=1)


def test_a_deflated_file_is_read_unless_it_inflates_past_the_limit(tmp_path):
    dataset = pydicom.dcmread(write_dicom(path := tmp_path / "a.dcm", RAMP, **WINDOW))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(path)
    assert first_row(read_image(path)) == SHOWN
    header = 144 + pydicom.filereader.read_file_meta_info(path).FileMetaInformationGroupLength
    deflater = zlib.compressobj(1, wbits=-15)
    megabyte = deflater.compress(bytes(10**6)) + deflater.flush(zlib.Z_FULL_FLUSH)
    path.write_bytes(path.read_bytes()[:header] + megabyte * 3000)
    with pytest.raises(pyvil.PyvilError, match="400 MB"):
        read_image(path)


@pytest.mark.parametrize("name", ["{}_mask", "{}_mask_1", "{}-Segmentation", "gt_{}"])
def test_masks_beside_their_images_are_passed_over_and_counted(tmp_path, name):
    for image in list(write_tree(tmp_path, "ab", count=2).rglob("*.png")):
        Image.new("1", (16, 16)).save(image.with_stem(name.format(image.stem)))
    assert len(pyvil.load_data(tmp_path)) == 12
    assert sum(files.count for files in pyvil.audit_data(tmp_path).passed_over) == 12


def test_a_class_may_be_called_mask(tmp_path):
    data = pyvil.load_data(write_tree(tmp_path, "ab", ["mask", "no_mask"], count=2))
    assert (len(data), data.classes) == (8, ["mask", "no_mask"])


def test_the_bytes_of_a_file_are_one_image(trained, tree):
    run, path = trained("erm"), tree / "sketch" / "bars" / "0.png"
    assert run.predict(path.read_bytes()).probs.tolist() == run.predict(path).probs.tolist()
