"""This module is the one path from a DICOM file to sRGB pixels."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from pydicom import Dataset, uid

from dicom_node.imaging import codestreams, colour_profiles, native
from dicom_node.imaging.codestreams.jpeg import HardwareDecoder, Jpeg
from dicom_node.imaging.headers import MAX_FRAMES, frame_count, number, text
from dicom_node.imaging.image_file import ImageFile, Span, open_image
from dicom_node.imaging.samples import DAMAGED, MAX_SIDE, DecodeError, Samples
from models.findings import WORKING_SIZE, Pixels
lazy from dicom_node.imaging.video import Clip

MAX_FRAME_BYTES = 500_000_000
JOINED_FRAMES = re.compile(rb"\xff\xd9\0?\xff[\xd8\x4f]\xff")


def decode(path: Path, frame: int = 1, shorter_side: int = WORKING_SIZE) -> Pixels:
    """Decode one frame, counted from 1. A large one is reduced, but not below `shorter_side`."""
    with open_frames(path) as frames:
        return frames.decode(frame, shorter_side)


def read_header(path: Path) -> Dataset:
    """Return a file's header, with the size and the number of the frames that are really there."""
    with open_frames(path) as frames:
        return frames.header


@contextmanager
def open_frames(path: Path, hardware_decoder: HardwareDecoder | None = None) -> Iterator[Frames]:
    """Open a file for decoding any number of its frames."""
    with open_image(path) as image:
        yield Frames(image, hardware_decoder)


class Frames:
    """This class counts, measures and decodes the frames of one open file, in any encoding."""

    def __init__(self, image: ImageFile, hardware_decoder: HardwareDecoder | None = None) -> None:
        self.image = image
        self.hardware_decoder = hardware_decoder
        self.photometric = text(image.header, "PhotometricInterpretation").upper()
        self.is_video = image.syntax in uid.MPEGTransferSyntaxes
        self.stated_count = frame_count(image.header)
        self._has_too_many = number(image.header, "NumberOfFrames") > MAX_FRAMES

    @cached_property
    def header(self) -> Dataset:
        """Return the header, with Rows, Columns and Number of Frames corrected where the device erred.

        Results take their geometry from it, and so lie on the decoded pixels.
        """
        header = self.image.header
        if self.count != self.stated_count:
            header.add_new("NumberOfFrames", "IS", self.count)
        with suppress(DecodeError), self.explaining_faults():
            for keyword, value in zip(("Rows", "Columns"), self._shape, strict=True):
                if text(header, keyword) != str(value):
                    header.add_new(keyword, "US", value)
        return header

    @cached_property
    def count(self) -> int:
        """Return the number of frames.

        Those that are there count, not those that the header states. But where the data break off, the
        stated number stands, so that the lost frames are reported.
        """
        with suppress(DecodeError), self.explaining_faults():
            self._check_header()
            if self.is_video:
                found = self.clip.count
            elif self._is_native:
                found = self._native.count
            else:
                found = len(self._frame_fragments)
            if 0 < found <= MAX_FRAMES and (found >= self.stated_count or not self._breaks_off()):
                return found
        return self.stated_count

    @cached_property
    def clip(self) -> Clip:
        """Return the video stream."""
        self._check_header()
        return Clip(partial(self.image.excerpt, self._fragments))

    def decode(self, frame: int, shorter_side: int, apply_profile: bool = True) -> Pixels:
        """Decode one frame, counted from 1, or raise DecodeError with the reason."""
        with self.explaining_faults():
            self._check_header()
            embedded_profile = None
            if self.is_video:
                pixels = self.clip.decode(frame, shorter_side)
            elif not self.image.pixel_data.length:
                raise DecodeError("the image has no pixels")
            else:
                samples, embedded_profile = self._samples(frame - 1, shorter_side)
                pixels = samples.as_rgb(self.image.header)
            return self.to_srgb(pixels, embedded_profile) if apply_profile else pixels

    def to_srgb(self, pixels: Pixels, embedded_profile: bytes | None = None) -> Pixels:
        """Apply the header's ICC profile, or else the one that is embedded in the codestream."""
        profile = colour_profiles.stated_profile(self.image.header) or embedded_profile
        return colour_profiles.to_srgb(pixels, profile)

    @contextmanager
    def explaining_faults(self) -> Iterator[None]:
        """Turn any error of a codec into a DecodeError, since each codec has errors of its own."""
        try:
            yield
        except DecodeError, MemoryError:
            raise
        except Exception as error:
            raise self._undecodable() from error

    def _undecodable(self) -> DecodeError:
        return DecodeError(f"its pixels are damaged or in an unsupported encoding ({self.image.syntax.name})")

    def _check_header(self) -> None:
        if self._has_too_many:
            raise DecodeError(f"the image has more than {MAX_FRAMES:,} frames")
        if self.image.damaged_tags:
            raise DecodeError(f"its header is damaged at {self.image.damaged_tags[0]}")

    def _breaks_off(self) -> bool:
        """Tell whether frames may have been lost, or may lie where they cannot be found."""
        if self.image.is_cut_short:
            return True
        if self.is_video:
            return self.clip.breaks_off()
        return not self._is_native and bool(JOINED_FRAMES.search(self._read(0)))

    @cached_property
    def _shape(self) -> tuple[int, int]:
        """Return the rows and columns of the stream, or the header's where it has none of its own."""
        if self.is_video:
            return self.clip.shape
        if not self._signature:
            return number(self.image.header, "Rows"), number(self.image.header, "Columns")
        for index in range(len(self._frame_fragments)):
            with suppress(DecodeError), self.explaining_faults():  # A damaged frame does not spoil the rest.
                stream = self._codestream(index)
                if 0 < stream.rows <= MAX_SIDE and 0 < stream.columns <= MAX_SIDE:
                    return stream.rows, stream.columns
        raise self._undecodable()

    def _samples(self, index: int, shorter_side: int) -> tuple[Samples, bytes | None]:
        """Return a frame's samples, and the ICC profile that is embedded in its codestream."""
        if self._is_native:
            return self._native.decode(index, shorter_side), None
        if not self._signature:
            if (
                self.image.syntax != uid.RLELossless
                and self.image.syntax not in uid.UncompressedTransferSyntaxes
            ):
                raise self._undecodable()
            return native.decode_rle(self._read(index), self.image.header, shorter_side), None
        stream = self._codestream(index)
        if isinstance(stream, Jpeg):
            stream = replace(stream, hardware_decoder=self.hardware_decoder)
        samples = stream.decode(self.photometric, shorter_side)
        if (stream.rows, stream.columns) != self._shape:  # A mask on it would have no place in the SEG.
            raise DecodeError("the frame differs in size from the first")
        stored = number(self.image.header, "BitsStored")
        if 8 <= stored < samples.bits and samples.values.max() < 1 << stored:
            samples = replace(samples, bits=stored)  # The stream is wider than its values need.
        return samples, stream.icc_profile

    def _codestream(self, index: int) -> codestreams.Codestream:
        return codestreams.parse(self._read(index)) if index else self._first_codestream

    @cached_property
    def _first_codestream(self) -> codestreams.Codestream:
        return codestreams.parse(self._read(0))

    @cached_property
    def _native(self) -> native.NativeFrames:
        return native.NativeFrames(self.image)

    @cached_property
    def _is_native(self) -> bool:
        if self.image.encapsulated:
            return False
        return (
            self.image.syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless) and not self._signature
        )

    @cached_property
    def _signature(self) -> bytes | None:
        """Return the signature with which this image's codestreams start, if it holds codestreams."""
        if not self.image.encapsulated and self.image.syntax in uid.UncompressedTransferSyntaxes:
            return None
        signatures = (codestreams.signature_of(self._start_of(each)) for each in self._fragments[:2])
        return next(filter(None, signatures), None)

    @cached_property
    def _fragments(self) -> list[Span]:
        if not self.image.encapsulated:
            return [self.image.pixel_data]
        items = self.image.items
        # Some devices leave out the offset table, which should be the first item.
        has_table = not (items and codestreams.signature_of(self._start_of(items[0])))
        return [item for item in items[has_table:] if item.length]

    @cached_property
    def _frame_fragments(self) -> list[list[Span]]:
        """Group the fragments by frame. Signatures decide, since offset tables are often wrong."""
        if len(self._fragments) == self.stated_count:
            return [[fragment] for fragment in self._fragments]
        frames: list[list[Span]] = []
        for fragment in self._fragments:
            start = self._start_of(fragment)
            starts_frame = (
                start.startswith(self._signature) if self._signature else native.is_rle_frame(start)
            )
            if starts_frame or not frames:
                frames.append([])
            frames[-1].append(fragment)
        return frames

    def _start_of(self, fragment: Span) -> bytes:
        return self.image.peek(fragment.start, min(fragment.length, 8))

    def _read(self, index: int) -> bytes:
        if index >= len(self._frame_fragments):
            raise DecodeError(DAMAGED)
        fragments = self._frame_fragments[index]
        if sum(span.length for span in fragments) > MAX_FRAME_BYTES:
            raise DecodeError(f"a frame has more than {MAX_FRAME_BYTES // 10**6} MB")
        return b"".join(self.image.peek(*span) for span in fragments)
