import numpy as np
import pytest
from pydicom import dcmread

from dicom_node.imaging.frames import DecodeError, decode
from tests.support.programs import SHARED, needs_real_images, program, run
from tests.support.studies import picture, save, study, uncompressed


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize(
    ("tool", "options", "tolerance"),
    [
        ("dcmconv", ["+ti"], 0),
        ("dcmconv", ["+tb"], 0),
        ("dcmconv", ["+td"], 0),
        ("dcmcrle", [], 0),
        ("dcmcjpls", [], 0),
        ("dcmcjpeg", ["+e1"], 0),
        ("dcmcjpeg", ["+eb"], 3),
        ("dcmcjpeg", ["+eb", "+cr"], 3),
    ],
)
def test_every_encoding_gives_the_same_picture(tool, options, tolerance, scale, tmp_path):
    pixels = picture("uc", True).pixels.repeat(scale, 0).repeat(scale, 1)
    [plain] = save([uncompressed(study()[0], pixels)], tmp_path)
    run(program(tool), *options, plain, tmp_path / "encoded.dcm", check=True)
    decoded = decode(dcmread(tmp_path / "encoded.dcm"))
    assert np.abs(decoded.astype(int) - picture("uc", True).pixels).mean() <= tolerance


@needs_real_images
def test_the_public_colour_bars_decode_alike():
    reference = decode(dcmread(SHARED / "dicom/SC_rgb.dcm"))
    files = [path for path in (SHARED / "dicom").iterdir() if "small_odd" not in path.name]
    errors = {path.name: np.abs(decode(dcmread(path)).astype(int) - reference).mean() for path in files}
    assert len(errors) > 30
    assert {name: error for name, error in errors.items() if error > 8} == {}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"Rows": 60000, "Columns": 60000}, "more than 80,000,000 pixels"),
        ({"NumberOfFrames": 10**9}, "2,000 frames"),
        ({"Rows": None}, "no pixels"),
        ({"Rows": 100}, "differ in size"),
        ({"PixelData": b"\xfe\xff\x00\xe0\0\0\0\0\xfe\xff\x00\xe0\2\0\0\0no"}, "damaged"),
    ],
)
def test_unreadable_pixels_give_a_reason(change, reason):
    with pytest.raises(DecodeError, match=reason):
        decode(study(**change)[0])
