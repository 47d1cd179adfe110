"""The one path from a DICOM file to RGB pixels."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder

from dicom_node.imaging import codestreams
from dicom_node.imaging.headers import MAX_FRAMES, frame_count, number, text
from dicom_node.imaging.image_file import ImageFile, Span, open_image
from dicom_node.imaging.samples import DecodeError, Samples, reduction
from models.findings import WORKING_SIZE, Pixels

if TYPE_CHECKING:
    from dicom_node.imaging.video import Clip

MAX_FRAME_BYTES = 500_000_000


def decode(path: Path, frame: int = 1, shorter_side: int = WORKING_SIZE) -> Pixels:
    """One frame, counted from 1. A large one is reduced, but not below `shorter_side`."""
    with open_frames(path) as frames:
        return frames.decode(frame, shorter_side)


def read_header(path: Path) -> Dataset:
    """Its Rows and Columns are those of the picture, even where the device wrote others."""
    with open_frames(path) as frames, suppress(DecodeError), frames.explaining_faults():
        frames.header.Rows, frames.header.Columns = frames.shape()
    return frames.header


@contextmanager
def open_frames(path: Path) -> Iterator["Frames"]:
    with open_image(path) as image:
        yield Frames(image)


class Frames:
    def __init__(self, image: ImageFile) -> None:
        self.image, self.header = image, image.header
        self.photometric = text(self.header, "PhotometricInterpretation").upper()
        self.is_video = image.syntax in uid.MPEGTransferSyntaxes

    def decode(self, frame: int, shorter_side: int) -> Pixels:
        with self.explaining_faults():
            if number(self.header, "NumberOfFrames") > MAX_FRAMES:
                raise DecodeError(f"the image has more than {MAX_FRAMES:,} frames")
            if self.is_video:
                from dicom_node.imaging.video import as_rgb

                found, picture = next(self.clip.frames(frame), (0, None))
                if picture is None or found != frame:
                    raise DecodeError("the frame is missing or damaged")
                return as_rgb(picture, shorter_side)
            samples, factor = self._samples(frame - 1, shorter_side)
            return samples.as_rgb(self.header, factor)

    def shape(self) -> tuple[int, int]:
        if self.is_video:
            return self.clip.rows, self.clip.columns
        if self._is_codestream:
            first = self._streams[0][0]
            stream = codestreams.parse(self.image.peek(first.start, min(first.length, 1 << 17)))
            return stream.rows, stream.columns
        return number(self.header, "Rows"), number(self.header, "Columns")

    @contextmanager
    def explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except (DecodeError, MemoryError):
            raise
        except Exception as error:  # Each codec has errors of its own.
            raise DecodeError(
                f"its pixels are damaged or in an unsupported encoding ({self.image.syntax.name})"
            ) from error

    def _samples(self, index: int, shorter_side: int) -> tuple[Samples, int]:
        """And the factor by which they have yet to be reduced."""
        if not self.image.pixel_data.length:
            raise DecodeError("the image has no pixels")
        if not self._is_codestream:
            rows, columns = self.shape()
            factor = reduction(rows, columns, shorter_side)
            return (self._rle if self.image.encapsulated else self._native)(index, rows, columns), factor
        stream = codestreams.parse(self._read(index))
        samples, factor = stream.decode(
            self.photometric, reduction(stream.rows, stream.columns, shorter_side)
        )
        stored = number(self.header, "BitsStored")
        if 8 <= stored < samples.bits and samples.values.max() < 1 << stored:  # A wider stream than needed.
            samples = Samples(samples.values, samples.photometric, stored)
        return samples, factor

    def _native(self, index: int, rows: int, columns: int) -> Samples:
        header, pixel_data, photometric = self.header, self.image.pixel_data, self.photometric
        samples, allocated, high_bit = self._layout()
        whole = rows * columns * samples * allocated // 8
        # Software that decompresses an image often leaves this value as it was.
        halved = photometric.endswith("_422") and pixel_data.length < whole * frame_count(header)
        if pixel_data.length < (index + 1) * (whole * 2 // 3 if halved else whole):
            raise DecodeError("its pixels are cut short")
        syntax = uid.ExplicitVRLittleEndian if self.image.little_endian else uid.ExplicitVRBigEndian
        layout: dict[str, Any] = {
            "rows": rows,
            "columns": columns,
            "number_of_frames": frame_count(header),
            "samples_per_pixel": samples,
            "photometric_interpretation": "YBR_FULL_422"
            if halved
            else "RGB"
            if samples > 1
            else "MONOCHROME2",
            "planar_configuration": 0 if halved else number(header, "PlanarConfiguration"),
            "bits_allocated": allocated,
            "bits_stored": high_bit + 1,
            "pixel_representation": number(header, "PixelRepresentation"),
            "pixel_keyword": "PixelData",
            "pixel_vr": self.image.pixel_vr or "OW",
        }
        values, _ = get_decoder(syntax).as_array(
            self.image.excerpt([pixel_data]), index=index, raw=True, **layout
        )
        return Samples(values, photometric, high_bit + 1)

    def _rle(self, index: int, rows: int, columns: int) -> Samples:
        """PS3.5 annex G: a PackBits segment for each byte of each sample. pydicom unpacks them in Python."""
        content, (samples, allocated, high_bit) = self._read(index), self._layout()
        count, *starts = struct.unpack_from("<16I", content)
        planes = np.empty((rows * columns, samples * allocated // 8), np.uint8)
        bounds = zip(starts[:count], [*starts[1:count], len(content)], strict=True)
        for plane, (start, end) in zip(planes.T, bounds, strict=True):
            # With room for padding.
            unpacked = imagecodecs.packbits_decode(content[start:end], out=len(plane) + 256)
            plane[:] = np.frombuffer(unpacked, np.uint8, len(plane))
        values = planes.view(f">u{allocated // 8}").reshape(rows, columns, samples)
        return Samples(values[..., 0] if samples == 1 else values, self.photometric, high_bit + 1)

    def _layout(self) -> tuple[int, int, int]:
        """Samples per pixel, bits allocated and high bit."""
        is_colour = self.photometric.startswith(("RGB", "YBR"))
        samples = number(self.header, "SamplesPerPixel") or (3 if is_colour else 1)
        allocated = number(self.header, "BitsAllocated") or 8
        stored = min(number(self.header, "BitsStored") or allocated, allocated)
        if samples not in (1, 3) or allocated not in (8, 16, 32):
            raise DecodeError(f"its pixels have {samples} samples of {allocated} bits")
        return samples, allocated, min(max(number(self.header, "HighBit"), stored - 1), allocated - 1)

    def _read(self, index: int) -> bytes:
        if index >= len(self._streams):
            raise DecodeError("the frame is missing or damaged")
        if sum(span.length for span in self._streams[index]) > MAX_FRAME_BYTES:
            raise DecodeError(f"a frame has more than {MAX_FRAME_BYTES // 10**6} MB")
        return b"".join(self.image.peek(*span) for span in self._streams[index])

    @cached_property
    def _fragments(self) -> list[Span]:
        if not self.image.encapsulated:
            return [self.image.pixel_data]
        items = self.image.items  # Some devices leave out the offset table.
        return [item for item in items[not (items and self._starts_frame(items[0])) :] if item.length]

    @cached_property
    def _streams(self) -> list[list[Span]]:
        """Each frame's fragments. They are found by their markers, since offset tables are often wrong."""
        if frame_count(self.header) == 1:
            return [self._fragments]
        streams: list[list[Span]] = []
        for fragment in self._fragments:
            if (
                len(self._fragments) == frame_count(self.header)
                or self._starts_frame(fragment)
                or not streams
            ):
                streams.append([])
            streams[-1].append(fragment)
        return streams

    def _starts_frame(self, fragment: Span) -> bool:
        return self.image.peek(fragment.start, min(fragment.length, 8)).startswith(codestreams.SIGNATURES)

    @cached_property
    def _is_codestream(self) -> bool:
        compressed = self.image.encapsulated or self.image.syntax not in uid.UncompressedTransferSyntaxes
        if compressed and any(map(self._starts_frame, self._fragments[:2])):
            return True
        if compressed and self.image.syntax not in (uid.RLELossless, *uid.MPEGTransferSyntaxes):
            raise DecodeError(
                f"its pixels are damaged or in an unsupported encoding ({self.image.syntax.name})"
            )
        return False

    @cached_property
    def clip(self) -> "Clip":
        from dicom_node.imaging.video import Clip  # FFmpeg is slow to load, and most studies do without it.

        return Clip(self.image.excerpt(self._fragments))
