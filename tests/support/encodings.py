"""These helpers put one small picture into DICOM files, in many encodings."""

import struct
from io import BytesIO

import imagecodecs
import numpy as np
from PIL import Image
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space

from dicom_node.imaging.frames import decode
from tests.support.studies import picture, study, uncompressed

RGB = picture("uc", True).pixels[181:300, 240:401]  # Odd sizes, which need padding.
YBR = convert_color_space(RGB, "RGB", "YBR_FULL")


def error(path, expected=RGB, frame=1):
    return np.abs(decode(path, frame).astype(int) - expected).mean()


def native(values, photometric, bits=8, **attributes):
    image = uncompressed(study(positives=[True])[0], RGB)
    image.set_pixel_data(values, photometric, bits)
    image.update(attributes)
    return image


def compressed(streams, syntax, photometric, **attributes):
    [image] = study(positives=[True], Rows=RGB.shape[0], Columns=RGB.shape[1])
    image.file_meta.TransferSyntaxUID, image.PixelData = syntax, encapsulate(list(map(bytes, streams)))
    image.update({"PhotometricInterpretation": photometric} | attributes)
    return image


def jpeg(pixels=RGB, **options):
    content = BytesIO()
    Image.fromarray(pixels).save(content, "JPEG", **{"quality": 95, "subsampling": 0} | options)
    return content.getvalue()


def wide(bits):
    return (RGB.astype(np.uint16) << bits - 8) | (RGB >> 16 - bits)


def lossless_jpeg(values, bits):
    return imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=bits)


def jpeg_2000(values, **options):
    return imagecodecs.jpeg2k_encode(values, **{"codecformat": "j2k", "reversible": True} | options)


def claiming(side, block_exponent=4, tile=None, padding=0):
    """Return a small JPEG 2000 stream that claims to be a large one."""
    content = bytearray(jpeg_2000(RGB[:24, :24]))
    content[8:16] = side.to_bytes(4) * 2
    content[24:32] = (tile or side).to_bytes(4) * 2
    style = content.index(b"\xff\x52")
    content[style + 10 : style + 12] = [block_exponent] * 2
    return bytes(content) + bytes(padding)


def sequence(items, defined):
    start = struct.pack("<HH2s2xI", 0x0040, 0x0555, b"SQ", len(items) if defined else 0xFFFFFFFF)
    return start + items + (b"" if defined else b"\xfe\xff\xdd\xe0" + bytes(4))


def nested(depth, defined):
    content = b""
    for _ in range(depth):
        start = b"\xfe\xff\x00\xe0" + struct.pack("<I", len(content) if defined else 0xFFFFFFFF)
        content = sequence(start + content + (b"" if defined else b"\xfe\xff\x0d\xe0" + bytes(4)), defined)
    return content
