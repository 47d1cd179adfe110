"""This package decodes JPEG, JPEG-LS, JPEG 2000 and JPEG XL frames.

Where a codestream and its DICOM header disagree, the codestream is right.
"""

from dicom_node.imaging.codestreams import jpeg, jpeg_2000, jpeg_xl
from dicom_node.imaging.codestreams.base import Codestream
from dicom_node.imaging.samples import DAMAGED, DecodeError

__all__ = ["Codestream", "parse", "signature_of"]

PARSERS = {
    jpeg.SIGNATURE: jpeg.parse,
    jpeg_2000.SIGNATURE: jpeg_2000.parse,
    jpeg_2000.CONTAINER_SIGNATURE: jpeg_2000.parse,
    jpeg_xl.SIGNATURE: jpeg_xl.parse,
    jpeg_xl.CONTAINER_SIGNATURE: jpeg_xl.parse,
}


def signature_of(content: bytes) -> bytes | None:
    """Return the codec's signature with which these bytes start, if there is one."""
    return next(filter(content.startswith, PARSERS), None)


def parse(content: bytes) -> Codestream:
    """Read a codestream's own header, without decoding its pixels."""
    signature = signature_of(content)
    if not signature:
        raise DecodeError(DAMAGED)
    return PARSERS[signature](content)
