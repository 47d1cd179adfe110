import json
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate, itemize_fragment
from pydicom.pixels import pixel_array

from dicom_node.imaging import image_file
from dicom_node.imaging.frames import decode, read_header
from dicom_node.imaging.headers import HeaderError
from dicom_node.imaging.samples import DecodeError
from tests.support.encodings import (
    RGB,
    YBR,
    claiming,
    compressed,
    error,
    jpeg,
    jpeg_2000,
    lossless_jpeg,
    native,
    wide,
)
from tests.support.programs import BIN, SHARED, needs_real_images, program, run
from tests.support.studies import save

INDEXED = Image.fromarray(RGB).quantize(256)
QUANTISED = np.asarray(INDEXED.convert("RGB"))


def unmarked(stream):
    assert stream[6:10] == b"JFIF"
    return stream[:2] + stream[20:]


def samples_as_they_are(pixels):
    content = BytesIO()
    Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes()).save(
        content, "JPEG", quality=98, subsampling=0
    )
    return unmarked(content.getvalue())


def palette(entry_bits, shift):
    image = native(np.asarray(INDEXED), "PALETTE COLOR")
    for name, table in zip(
        ["Red", "Green", "Blue"], np.reshape(INDEXED.getpalette(), (-1, 3)).T, strict=True
    ):
        image.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [256, 0, entry_bits])
        image.add_new(
            f"{name}PaletteColorLookupTableData",
            "OW",
            (table << shift).astype(f"<u{entry_bits // 8}").tobytes(),
        )
    return image


SOURCES = {
    "RGB": lambda: native(RGB, "RGB"),
    "planar": lambda: native(RGB, "RGB", PlanarConfiguration=1, PixelData=RGB.transpose(2, 0, 1).tobytes()),
    "YBR": lambda: native(YBR, "YBR_FULL"),
    "12 bits": lambda: native(wide(12), "RGB", 12),
    "16 bits": lambda: native(wide(16), "RGB", 16),
    "palette": lambda: palette(16, 8),
}
CONVERSIONS = [
    ["dcmconv", "+ti"],
    ["dcmconv", "+tb"],
    ["dcmconv", "+td"],
    ["dcmcrle"],
    ["dcmcjpeg", "+e1"],
    ["dcmcjpls"],
]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("conversion", CONVERSIONS, ids=" ".join)
def test_dcmtks_lossless_encodings_give_the_same_picture(source, conversion, tmp_path):
    [plain] = save([SOURCES[source]()], tmp_path)
    run(program(conversion[0]), *conversion[1:], plain, tmp_path / "encoded.dcm", check=True)
    assert error(plain, QUANTISED if source == "palette" else RGB) <= (0.5 if source == "YBR" else 0)
    assert error(tmp_path / "encoded.dcm", decode(plain)) == 0


@pytest.mark.parametrize(
    "options",
    ["+eb", "+eb +cr", "+eb +s4", "+eb +np", "+eb +fs 1 -ot", "+ee +bt", "+ee +bt +cr", "+ep", "+el +sv 7"],
)
def test_dcmtks_other_jpeg_encodings_give_the_same_picture(options, tmp_path):
    [plain] = save([native(wide(12), "RGB", 12) if "+bt" in options else native(RGB, "RGB")], tmp_path)
    run(program("dcmcjpeg"), *options.split(), plain, tmp_path / "encoded.dcm", check=True)
    assert error(tmp_path / "encoded.dcm") < 3


BASELINE, LOSSLESS, J2K = uid.JPEGBaseline8Bit, uid.JPEGLosslessSV1, uid.JPEG2000Lossless
FIELD_CASES = {
    "JPEG 2000": lambda: compressed([jpeg_2000(RGB)], J2K, "YBR_RCT"),
    "JPEG 2000, lossy": lambda: compressed(
        [jpeg_2000(RGB, level=50, reversible=False)], uid.JPEG2000, "YBR_ICT"
    ),
    "JPEG 2000 in a JP2 file": lambda: compressed([jpeg_2000(RGB, codecformat="jp2")], J2K, "RGB"),
    "JPEG 2000 of YBR": lambda: compressed([jpeg_2000(YBR, mct=False)], J2K, "YBR_FULL"),
    "JPEG 2000, transformed, called YBR": lambda: compressed([jpeg_2000(RGB, mct=True)], J2K, "YBR_FULL_422"),
    "JPEG 2000, 12 bits": lambda: compressed([jpeg_2000(wide(12), bitspersample=12)], J2K, "YBR_RCT"),
    "HTJ2K": lambda: compressed(
        [imagecodecs.htj2k_encode(RGB, reversible=True)], uid.HTJ2KLossless, "YBR_RCT"
    ),
    "HTJ2K, 16 bits": lambda: compressed(
        [imagecodecs.htj2k_encode(wide(16))], uid.HTJ2K, "RGB", BitsStored=16
    ),
    "JPEG-LS, near lossless": lambda: compressed(
        [imagecodecs.jpegls_encode(RGB, level=2)], uid.JPEGLSNearLossless, "RGB"
    ),
    "12 bits in a 16-bit stream": lambda: compressed(
        [lossless_jpeg(wide(12), 16)], LOSSLESS, "RGB", BitsStored=12
    ),
    "JFIF called RGB": lambda: compressed([jpeg()], BASELINE, "RGB"),
    "JFIF called grey": lambda: compressed([jpeg()], BASELINE, "MONOCHROME2", SamplesPerPixel=1),
    "JFIF called planar, 16 bits": lambda: compressed(
        [jpeg()], BASELINE, "", PlanarConfiguration=1, BitsStored=16
    ),
    "RGB JPEG called YBR": lambda: compressed([jpeg(keep_rgb=True)], BASELINE, "YBR_FULL_422"),
    "unmarked RGB JPEG": lambda: compressed([samples_as_they_are(RGB)], BASELINE, "RGB"),
    "unmarked YBR JPEG": lambda: compressed([samples_as_they_are(YBR)], BASELINE, "YBR_FULL"),
    "subsampled JPEG called RGB": lambda: compressed([unmarked(jpeg(subsampling=1))], BASELINE, "RGB"),
    "JPEG of another size": lambda: compressed([jpeg()], BASELINE, "YBR_FULL_422", Rows=161, Columns=119),
    "JPEG without a size": lambda: compressed([jpeg()], BASELINE, "YBR_FULL_422", Rows=None, Columns=0),
    "JPEG called lossless": lambda: compressed([jpeg(progressive=True)], LOSSLESS, "RGB"),
    "JPEG 2000 called JPEG": lambda: compressed([jpeg_2000(RGB)], BASELINE, "YBR_FULL_422"),
    "JPEG with a thumbnail": lambda: compressed(
        [jpeg(exif=b"Exif\0\0" + jpeg(RGB[:8, :8]))], BASELINE, "RGB"
    ),
    "no offset table item": lambda: compressed(
        [b".."], BASELINE, "RGB", PixelData=itemize_fragment(jpeg() + b"\0"[: len(jpeg()) % 2])
    ),
    "whole YBR called 422": lambda: native(YBR, "YBR_FULL", PhotometricInterpretation="YBR_FULL_422"),
    "RGB called YBR_ICT": lambda: native(RGB, "RGB", PhotometricInterpretation="YBR_ICT"),
    "studio range": lambda: native(
        ((YBR - [0, 128, 128]) * [219, 224, 224] / 255 + [16.5, 128.5, 128.5]).astype(np.uint8),
        "YBR_FULL",
        PhotometricInterpretation="YBR_PARTIAL_422",
    ),
    "bits missing": lambda: native(RGB, "RGB", BitsStored=None, HighBit=None, PlanarConfiguration=None),
    "12 high bits": lambda: native(wide(16), "RGB", 16, BitsStored=12, HighBit=15),
}


@pytest.mark.parametrize("case", FIELD_CASES)
def test_odd_encodings_and_wrong_headers_give_the_same_picture(case, tmp_path):
    [path] = save([FIELD_CASES[case]()], tmp_path)
    assert error(path) < 2.5
    assert (read_header(path).Rows, read_header(path).Columns) == RGB.shape[:2]


@pytest.mark.parametrize("entry_bits", [8, 16])
def test_a_palette_of_8_bit_colours_gives_the_quantised_picture(entry_bits, tmp_path):
    [path] = save([palette(entry_bits, 0)], tmp_path)
    assert error(path, QUANTISED) == 0


@pytest.mark.parametrize("conversion", ["+ti", "+te"])
def test_a_bare_data_set_is_read(conversion, tmp_path):
    run(
        program("dcmconv"),
        "-F",
        conversion,
        *save([native(RGB, "RGB")], tmp_path),
        tmp_path / "bare",
        check=True,
    )
    assert error(tmp_path / "bare") == 0


def test_three_red_422_frames_are_converted_exactly_once(tmp_path):
    pairs = np.tile(np.array([76, 76, 85, 255], np.uint8), 3 * 8 * 4).tobytes()
    image = native(np.zeros((3, 8, 8, 3), np.uint8), "YBR_FULL", PixelData=pairs)
    image.PhotometricInterpretation = "YBR_FULL_422"
    [path] = save([image], tmp_path)
    assert [error(path, [254, 0, 0], frame) for frame in (1, 2, 3)] == [0, 0, 0]


@given(
    st.lists(st.integers(1, 4), min_size=2, max_size=5),
    st.sampled_from([jpeg, jpeg_2000]),
    st.binary(max_size=3),
)
def test_frames_are_found_however_they_are_fragmented(tmp_path_factory, pieces, encode, table):
    frames = [np.full((16, 16, 3), 40 * n, np.uint8) for n in range(len(pieces))]
    image = compressed([b".."], BASELINE, "RGB", NumberOfFrames=len(frames))
    fragments = (
        encapsulate([encode(each)], count, False)[8:] for each, count in zip(frames, pieces, strict=True)
    )
    image.PixelData = itemize_fragment(4 * table) + b"".join(fragments)
    [path] = save([image], tmp_path_factory.mktemp("frames"))
    assert [error(path, each, n) for n, each in enumerate(frames, 1)] == [0] * len(frames)


def test_a_large_picture_is_reduced_alike_in_every_encoding(tmp_path):
    large = RGB[:-1, :-1].repeat(4, 0).repeat(4, 1)
    for path in save([native(large, "RGB"), compressed([jpeg(large)], BASELINE, "RGB")], tmp_path):
        assert np.abs(decode(path, shorter_side=100).astype(int) - RGB[:-1, :-1]).mean() < 1.5


@needs_real_images
def test_the_public_files_decode_to_what_dcmtk_or_pydicom_shows(tmp_path):
    paths, shown = sorted((SHARED / "dicom").iterdir()), tmp_path / "shown.ppm"
    assert len(paths) > 30
    for path in paths:
        for frame in range(1, int(dcmread(path).get("NumberOfFrames", 1)) + 1):
            # This one calls its YBR stream RGB, and both programs believe it. It holds the usual bars.
            source = path.with_name("SC_rgb.dcm") if path.name == "SC_rgb_jpeg_lossy_gdcm.dcm" else path
            unknown = run(program("dcmj2pnm"), "+F", frame, source, shown).returncode
            expected = pixel_array(source) if unknown else np.asarray(Image.open(shown))
            assert error(path, expected, frame) < (1.5 if source == path else 3), path.name


def enormous(stream, marker=b"\xff\xc0"):
    at = stream.index(marker) + 5
    return stream[:at] + b"\xf0\x00\xf0\x00" + stream[at + 4 :]


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (lambda: native(RGB, "RGB", Rows=60000, Columns=60000), "more than 80,000,000 pixels"),
        (lambda: compressed([enormous(jpeg())], BASELINE, "RGB"), "more than 80,000,000 pixels"),
        (lambda: native(RGB, "RGB", NumberOfFrames=10**9), "1,000,000 frames"),
        (lambda: native(RGB, "RGB", Rows=None), "no pixels"),
        (lambda: native(RGB, "RGB", PixelData=b""), "no pixels"),
        (lambda: native(RGB, "RGB", Rows=120), "cut short"),
        (lambda: native(RGB, "RGB", PhotometricInterpretation=""), "RGB or YBR"),
        (lambda: compressed([b"no"], BASELINE, "RGB"), "damaged"),
        (lambda: compressed([jpeg()[:3000]], BASELINE, "RGB"), "cut short"),
        (lambda: compressed([lossless_jpeg(RGB, 8)[:9000]], LOSSLESS, "RGB"), "cut short"),
        (lambda: compressed([b"\3" + bytes(99)], uid.RLELossless, "RGB"), "damaged"),
    ],
)
def test_unreadable_pixels_give_a_reason(image, reason, tmp_path):
    with pytest.raises(DecodeError, match=reason):
        decode(*save([image()], tmp_path))


def test_a_file_that_inflates_or_has_a_header_past_the_limit_is_refused(tmp_path, monkeypatch):
    image = native(np.zeros((2000, 2000, 3), np.uint8), "RGB")
    image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    deflated, padded = save([image, native(RGB, "RGB", ICCProfile=bytes(17_000_000))], tmp_path)
    monkeypatch.setattr(image_file, "MAX_DEFLATED_BYTES", 5_000_000)
    with pytest.raises(HeaderError, match="inflates"):
        decode(deflated)
    with pytest.raises(HeaderError, match="header is larger than 16 MB"):
        decode(padded)


def test_images_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    huge_2000 = bytearray(jpeg_2000(RGB))
    huge_2000[8:16] = (60000).to_bytes(4) * 2
    images = [
        compressed([enormous(jpeg())], BASELINE, "RGB"),
        compressed([enormous(lossless_jpeg(RGB, 8), b"\xff\xc3")], LOSSLESS, "RGB"),
        compressed([huge_2000], J2K, "RGB"),
        compressed([claiming(8900, block_exponent=0)], J2K, "RGB"),
        compressed([bytes(64)], uid.RLELossless, "RGB", Rows=65535, Columns=65535),
        native(RGB, "RGB", NumberOfFrames=2**31 - 1),
    ]
    for image in images:
        image.BodyPartExamined = "STOMACH"  # Held, so that no model is loaded.
    save([*images, native(RGB, "RGB", BodyPartExamined="STOMACH")], tmp_path / "in")
    capped = ["prlimit", "--data=400000000", BIN / "scopenode", "analyze", tmp_path / "in", "--out", tmp_path]

    run(*capped, env={"OPENBLAS_NUM_THREADS": "1"}, check=True)

    *refused, sound = (
        each["images"] for each in json.loads((tmp_path / "findings.json").read_text())["studies"]
    )
    assert ["has more than" in frame["reason"] for [frame] in refused] == [True] * len(images)
    assert sound[0]["decoded"]
