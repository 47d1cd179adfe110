"""Malformed and unusual files give the clean picture or a reason, and never scrambled pixels."""

import json
import struct
import zlib
from contextlib import suppress
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate, get_frame
from pynetdicom.dsutils import encode as encode_data_set

from dicom_node.imaging import comparison, parsing, samples
from dicom_node.imaging.codestreams import base
from dicom_node.imaging.codestreams.jpeg import MAX_SCANS
from dicom_node.imaging.codestreams.jpeg_2000 import MAX_CODE_BLOCKS, MAX_PACKETS, MAX_TILES
from dicom_node.imaging.frames import decode, open_frames, read_header
from dicom_node.imaging.headers import HeaderError, dataset, reason_to_ignore, text
from dicom_node.imaging.image_file import JPEG_XL, open_image
from dicom_node.imaging.samples import DecodeError
from dicom_node.imaging.sampling import sample
from tests.support import clips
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
    nested,
    sequence,
    wide,
)
from tests.support.programs import ROOT
from tests.support.studies import encoded, of_kind, picture, report_text, save, study

BASELINE = uid.JPEGBaseline8Bit
END = b"\xff\xd9"
METADATA = 3 * (b"\xff\xe5" + (60002).to_bytes(2) + bytes(60000))
CODECS = {
    "baseline": lambda: jpeg(),
    "optimised 4:2:0": lambda: jpeg(optimize=True, subsampling=2),
    "restart markers": lambda: jpeg(restart_marker_rows=1),
    "progressive": lambda: jpeg(progressive=True),
    "12-bit JPEG": lambda: imagecodecs.jpeg8_encode(wide(12), 98, bitspersample=12, subsampling="444"),
    "lossless JPEG": lambda: lossless_jpeg(RGB, 8),
    "JPEG-LS": lambda: imagecodecs.jpegls_encode(RGB),
    "JPEG 2000": lambda: jpeg_2000(RGB),
    "tiled JPEG 2000": lambda: pillow_2000(tile_size=(64, 64), no_jp2=True),
    "JP2": lambda: pillow_2000(),
    "HTJ2K": lambda: imagecodecs.htj2k_encode(RGB, reversible=True),
    "JPEG XL": lambda: imagecodecs.jpegxl_encode(RGB, lossless=True, effort=1),
    "JPEG XL, 12 bits": lambda: imagecodecs.jpegxl_encode(
        wide(12), lossless=True, bitspersample=12, effort=1
    ),
    "JPEG XL, 16 bits": lambda: imagecodecs.jpegxl_encode(wide(16), lossless=True, effort=1),
    "JPEG XL, lossy": lambda: imagecodecs.jpegxl_encode(RGB, distance=0.3, usecontainer=True, effort=3),
    "JPEG XL of a JPEG": lambda: imagecodecs.jpegxl_encode_jpeg(jpeg()),
}


def pillow_2000(**options):
    content = BytesIO()
    Image.fromarray(RGB).save(content, "JPEG2000", **options)
    return content.getvalue()


@pytest.fixture
def stored(tmp_path):
    return lambda image: save([image], tmp_path / "in")[0]


@pytest.fixture(params=CODECS)
def stream(request):
    return bytes(CODECS[request.param]())


def of_stream(*streams, **attributes):
    return compressed(streams, BASELINE, "RGB", **{"BitsStored": 16} | attributes)


def sampled(path):
    with open_frames(path) as frames:
        return list(sample(frames, 100, 1))


def test_a_streams_own_size_decides(stream, stored):
    if stream.startswith(b"\xff\xd8"):
        stream = stream[:2] + METADATA + stream[2:]
    for size in [(161, 119), (0, 0), (None, None), (30000, 30000), (119, 160)]:
        image = of_stream(stream, Rows=size[0], Columns=size[1])
        if size[0] is None:
            del image.Rows, image.Columns
        path = stored(image)
        assert error(path) < 3
        assert (read_header(path).Rows, read_header(path).Columns) == RGB.shape[:2]


def test_a_whole_stream_needs_no_end_marker_and_may_be_padded(stream, stored):
    clean = decode(stored(of_stream(stream)))
    bare = stream.removesuffix(END)
    for variant in bare, bare + bytes(8192), stream + bytes(8192):
        assert np.array_equal(decode(stored(of_stream(variant))), clean)


@pytest.mark.parametrize("share", [0.3, 0.5, 0.9])
def test_part_of_a_stream_is_declined_whatever_follows_it(stream, share, stored):
    part = stream[: int(share * len(stream))]
    endings = [b"", END]
    if stream.endswith(END):
        endings += [bytes(8192), END + bytes(len(stream))]
    for ending in endings:
        with pytest.raises(DecodeError):
            decode(stored(of_stream(part + ending)))


def test_zeros_within_a_jpeg_are_damage_unless_they_code_a_black_border(stored):
    whole = jpeg()
    with pytest.raises(DecodeError):
        decode(stored(of_stream(whole[:4000] + bytes(len(whole)) + END)))
    bordered = np.pad(RGB, [(0, 600), (0, 600), (0, 0)])
    optimised = jpeg(bordered, optimize=True)
    assert bytes(512) in optimised
    assert np.abs(decode(stored(of_stream(optimised)), 1, 1000).astype(int) - bordered).mean() < 1


def test_a_jpeg_that_has_lost_its_middle_is_declined(stored):
    for whole in jpeg(), jpeg(restart_marker_rows=1):
        with pytest.raises(DecodeError):
            decode(stored(of_stream(whole[:3000] + whole[-3000:])))


def test_the_conformance_statement_gives_the_limits_of_complexity():
    section = (ROOT / "docs/conformance.md").read_text().split("## Limits of complexity")[1].split("\n#")[0]
    rows = [line.split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]
    assert [int(row[1].replace(",", "")) for row in rows] == [
        parsing.MAX_DEPTH,
        parsing.MAX_READS,
        samples.MAX_SIDE,
        base.MAX_PIXELS_PER_BYTE,
        MAX_SCANS,
        MAX_TILES,
        MAX_CODE_BLOCKS,
        MAX_PACKETS,
    ]


def test_a_picture_that_ends_in_grey_is_whole(stored):
    grey_below = np.pad(RGB, [(0, 40), (0, 0), (0, 0)], constant_values=128)
    assert error(stored(of_stream(lossless_jpeg(grey_below, 8))), grey_below) == 0
    assert error(stored(of_stream(jpeg(grey_below))), grey_below) < 2


def test_a_jpeg_that_is_decoded_at_a_reduced_size_is_checked_too(stored):
    whole = jpeg()
    clean = decode(stored(of_stream(whole)), 1, 25)
    assert np.array_equal(decode(stored(of_stream(whole[:-2])), 1, 25), clean)
    with pytest.raises(DecodeError):
        decode(stored(of_stream(whole[: len(whole) // 2] + END)), 1, 25)


@pytest.mark.parametrize("encoding", ["native", "planar", "16 bits", "RLE"])
@pytest.mark.parametrize("size", [(160, 118), (118, 159), (118, 161), (117, 160), (59, 80), (100, 100)])
def test_a_wrong_size_never_scrambles_pixels_that_have_none_of_their_own(encoding, size, stored):
    even = np.ascontiguousarray(RGB[:118, :160])
    image = native(even.astype(np.uint16) << 8, "RGB", 16) if encoding == "16 bits" else native(even, "RGB")
    if encoding == "planar":
        image.update({"PlanarConfiguration": 1, "PixelData": even.transpose(2, 0, 1).tobytes()})
    if encoding == "RLE":
        image.compress(uid.RLELossless)
    assert error(stored(image), even) == 0
    image.Rows, image.Columns = size
    assert all(isinstance(pixels, DecodeError) for _, pixels in sampled(stored(image)))


def test_native_pixels_may_be_followed_by_zeros_but_their_rows_may_not(stored):
    assert error(stored(native(RGB, "RGB", PixelData=RGB.tobytes() + bytes(8193)))) == 0
    aligned = np.pad(RGB.reshape(len(RGB), -1), [(0, 0), (0, 1)])
    with pytest.raises(DecodeError, match="do not fit"):
        decode(stored(native(RGB, "RGB", PixelData=aligned.tobytes())))


@pytest.mark.parametrize("count", [1, 3])
def test_422_of_odd_width_is_read_in_whole_pairs(count, stored):
    filled = np.pad(YBR, [(0, 0), (0, 1), (0, 0)], "edge")
    pairs = np.dstack([filled[:, ::2, 0], filled[:, 1::2, 0], filled[:, ::2, 1], filled[:, ::2, 2]])
    image = native(YBR, "YBR_FULL", PixelData=count * pairs.tobytes(), NumberOfFrames=count)
    image.PhotometricInterpretation = "YBR_FULL_422"
    assert error(stored(image), frame=count) < 2


FILM = np.stack([np.roll(RGB[:112, :160], 2 * n, 1) for n in range(50)])


def rle_film():
    image = native(FILM[:1], "RGB")
    image.compress(uid.RLELossless)
    image.PixelData = encapsulate([get_frame(image.PixelData, 0)] * 50)
    return image


FILMS = {
    "native": lambda: native(FILM, "RGB"),
    "RLE": rle_film,
    "JPEG": lambda: of_stream(*map(jpeg, FILM)),
    "MP4": lambda: clips.as_clip(study()[0], FILM),
    "transport stream": lambda: clips.as_clip(study()[0], FILM, container="mpegts"),
    "bare MPEG-2": lambda: clips.as_clip(study()[0], FILM, "mpeg2video", container="mpeg2video"),
}


@pytest.mark.parametrize("kind", FILMS)
def test_the_frames_that_are_there_are_counted(kind, stored):
    image = FILMS[kind]()
    for stated in 1, 2000, None:
        image.NumberOfFrames = stated
        path = stored(image)
        frames = sampled(path)
        assert read_header(path).NumberOfFrames == 50
        assert 25 < frames[-1].number <= 50
        assert not any(isinstance(pixels, DecodeError) for _, pixels in frames)


@pytest.mark.parametrize("kind", ["native", "JPEG", "transport stream", "bare MPEG-2"])
def test_frames_that_a_cut_has_lost_are_still_reported(kind, stored):
    image = FILMS[kind]()
    image.NumberOfFrames = 50
    path = stored(image)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    assert read_header(path).NumberOfFrames == 50
    assert isinstance(sampled(path)[-1].pixels, DecodeError)


@pytest.mark.parametrize("degrees", [90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_clip_is_turned_as_a_player_shows_it(degrees, mirrored, stored):
    path = stored(clips.as_clip(study()[0], FILM[:3], rotation=degrees, mirrored=mirrored))
    [(number, pixels)] = sampled(path)
    shown = np.rot90(FILM[number - 1], degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(pixels.astype(int) - shown).mean() < 4
    assert np.array_equal(decode(path, number), pixels)
    assert (read_header(path).Rows, read_header(path).Columns) == shown.shape[:2]


def test_a_slanted_clip_is_declined(stored):
    [(_, pixels)] = sampled(stored(clips.as_clip(study()[0], FILM[:3], rotation=30)))
    assert "slant" in str(pixels)


SRGB = imagecodecs.cms_profile("srgb")
PROFILES = {
    "Adobe RGB": imagecodecs.cms_profile("adobergb"),
    "P3": imagecodecs.cms_profile(
        "rgb",
        whitepoint=[0.3127, 0.329, 1],
        primaries=[0.68, 0.32, 1, 0.265, 0.69, 1, 0.15, 0.06, 1],
        gamma=2.2,
    ),
}


@pytest.mark.parametrize("name", PROFILES)
def test_a_picture_with_an_icc_profile_gives_its_srgb_twin(name, stored):
    profile = PROFILES[name]
    converted = imagecodecs.cms_transform(
        np.ascontiguousarray(RGB), SRGB, profile, colorspace="rgb", outcolorspace="rgb"
    )
    plain = stored(native(converted, "RGB"))
    embedded = stored(of_stream(jpeg(converted, icc_profile=profile)))
    assert error(plain) > 3
    assert error(stored(native(converted, "RGB", ICCProfile=profile))) < 1
    assert error(stored(native(converted, "RGB", OpticalPathSequence=[dataset(ICCProfile=profile)]))) < 1
    assert error(embedded) < 2.5
    assert comparison.same_picture(plain, embedded)
    assert comparison.matches_thumbnail(embedded, 1, comparison.thumbnail(converted))

    clip = clips.as_clip(study()[0], [np.ascontiguousarray(converted[:112, :160])] * 2)
    clip.ICCProfile = profile
    [(_, pixels)] = sampled(stored(clip))
    assert np.abs((pixels.astype(int) - RGB[:112, :160]).mean(axis=(0, 1))).max() < 2.5


@pytest.mark.parametrize("profile", [SRGB, b"no profile", imagecodecs.cms_profile("gray")], ids=len)
def test_an_srgb_or_unusable_profile_changes_nothing(profile, stored):
    assert error(stored(native(RGB, "RGB", ICCProfile=profile))) == 0


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (lambda: claiming(8900, 0), "pixels for each of its bytes"),
        (lambda: claiming(8900), "pixels for each of its bytes"),
        (lambda: claiming(8900, 0, padding=100_000), "code blocks"),
        (lambda: claiming(3000, 0), "code blocks"),
        (lambda: claiming(2000, tile=8), "tiles"),
        (lambda: b"\xff\x0a" + (2 << 1 | 8899 << 3 | 1 << 21 | 1 << 24).to_bytes(8, "little"), "its bytes"),
    ],
)
def test_a_small_stream_that_would_take_gigabytes_never_reaches_its_decoder(
    content, reason, stored, monkeypatch
):
    monkeypatch.setattr(imagecodecs, "jpeg2k_decode", pytest.fail)
    monkeypatch.setattr(imagecodecs, "jpegxl_decode", pytest.fail)
    with pytest.raises(DecodeError, match=reason):
        decode(stored(of_stream(content())))


def with_bytes(image, inserted, before=0x7FE00010, deflated=False):
    """Return an explicit VR file with some bytes before the element that has this tag."""
    start = encode_data_set(image[:before], False, True)
    data_set = start + inserted + encode_data_set(image[before:], False, True)
    if deflated:
        image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
        data_set = zlib.compress(data_set, wbits=-15)
    whole = encoded(image)
    return whole[: 144 + int.from_bytes(whole[140:144], "little")] + data_set


@pytest.mark.parametrize("defined", [True, False])
def test_nesting_is_limited(defined, tmp_path):
    path = tmp_path / "image.dcm"
    path.write_bytes(with_bytes(native(RGB, "RGB"), nested(32, defined)))
    assert error(path) == 0
    for depth in 33, 193, 3000:
        path.write_bytes(with_bytes(native(RGB, "RGB"), nested(depth, defined)))
        with pytest.raises(HeaderError, match="nested more than 32 deep"):
            read_header(path)


@pytest.mark.parametrize("defined", [True, False])
def test_two_million_empty_items_are_refused(defined, tmp_path):
    items = sequence(1_990_000 * (b"\xfe\xff\x00\xe0" + bytes(4)), defined)
    (path := tmp_path / "image.dcm").write_bytes(with_bytes(native(RGB, "RGB"), items, deflated=True))
    with pytest.raises(HeaderError, match="too many elements"):
        read_header(path)


def test_a_complex_object_of_another_class_is_still_recognised(tmp_path):
    report = native(RGB, "RGB", SOPClassUID=uid.ComprehensiveSRStorage)
    (path := tmp_path / "report.dcm").write_bytes(with_bytes(report, nested(193, False)))
    with open_image(path) as file:
        assert "is not analysed" in reason_to_ignore(file.header)


@pytest.mark.parametrize(
    "stale", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.MPEG4HP41]
)
@pytest.mark.parametrize("form", ["<HH2sH", "<HH0sI"], ids=["explicit", "implicit"])
def test_the_first_transfer_syntax_stands(stale, form, tmp_path):
    value = stale.encode() + bytes(len(stale) % 2)
    repeated = struct.pack(form, 2, 0x10, b"UI", len(value)) + value
    (path := tmp_path / "image.dcm").write_bytes(with_bytes(native(RGB, "RGB"), repeated, before=0))
    assert error(path) == 0
    assert text(read_header(path).file_meta, "TransferSyntaxUID") == uid.ExplicitVRLittleEndian


def test_results_lie_on_the_stream_and_a_damaged_header_costs_one_image(scopenode, tmp_path):
    pixels = picture("colposcopy", True).pixels
    before_acid, clean, wrong, in_xl, clip, *damaged = study("colposcopy", [True] * 8)
    for image in before_acid, clean:
        image.PixelData = encapsulate([jpeg(pixels)])
    content = get_frame(clean.PixelData, 0)
    wrong.PixelData = encapsulate([content[:2] + METADATA + content[2:]])
    wrong.Rows = 30000
    del wrong.Columns
    in_xl.PixelData = encapsulate([bytes(imagecodecs.jpegxl_encode_jpeg(content))])
    clips.as_clip(clip, [np.ascontiguousarray(np.rot90(pixels, -1))] * 50, rotation=90).NumberOfFrames = 1
    in_xl.file_meta.TransferSyntaxUID = JPEG_XL
    save([clean, wrong, in_xl, clip, before_acid], tmp_path / "in")
    for image, tag in zip(damaged, [0x00080050, 0x00200013, 0x00280008], strict=True):
        with suppress(KeyError):
            del image[tag]
        element = struct.pack("<HH2sH", tag >> 16, tag & 0xFFFF, b"ZZ", 0)
        (tmp_path / f"in/{tag}.dcm").write_bytes(with_bytes(image, element, before=tag))

    assert scopenode("analyze", tmp_path / "in", "--out", tmp_path / "out").exit_code == 0

    [found] = json.loads((tmp_path / "out/findings.json").read_text())["studies"]
    reasons = [each["reason"] for each in found["images"] if not each["decoded"]]
    assert ["header is damaged" in reason for reason in reasons] == [True] * 3
    results = [dcmread(path) for path in (tmp_path / "out").glob("*.dcm")]
    masks = {}
    for seg in of_kind(results, "SEG"):
        source = seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence[0].ReferencedSOPInstanceUID
        assert (seg.Rows, seg.Columns) == pixels.shape[:2]
        masks[source] = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)[0] > 0
    expected = masks[clean.SOPInstanceUID]
    for image in wrong, in_xl, clip:
        mask = masks[image.SOPInstanceUID]
        assert (mask & expected).sum() > 0.8 * (mask | expected).sum()
    [report] = of_kind(results, "SR")
    assert "48 frames were not examined" in report_text(report)
