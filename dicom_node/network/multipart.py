"""This module streams the DICOM objects of a multipart/related body into the spool."""

import zlib
from collections.abc import Iterator
from email.message import Message
from types import TracebackType
from typing import Self

from python_multipart import MultipartParser
from python_multipart.exceptions import MultipartParseError

from dicom_node.ledger.studies.intake import Origin
from dicom_node.network.ingest import IncomingObject, Ingest
from dicom_node.network.receipts import Receipt

MAX_PARTS = 10_000
MAX_PREAMBLE_BYTES = 1 << 16
INFLATED_CHUNK_BYTES = 1 << 20
GZIP_OR_ZLIB = zlib.MAX_WBITS + 32


class BodyError(ValueError):
    """The body is unusable. The message names what is wrong with it."""


class MediaTypeError(BodyError):
    """The body's media type is not that of DICOM objects in a multipart message."""


class Inflater:
    """An inflater undoes a body's Content-Encoding in small chunks, however far the body inflates."""

    def __init__(self, encoding: str) -> None:
        encoding = encoding.strip().lower()
        if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
            raise MediaTypeError("its Content-Encoding is neither gzip nor deflate")
        self.stream = None if encoding in ("", "identity") else zlib.decompressobj(GZIP_OR_ZLIB)

    def inflate(self, chunk: bytes) -> Iterator[bytes]:
        """Yield what the next chunk of the body holds."""
        if self.stream is None:
            yield chunk
            return
        while True:
            if self.stream.eof:  # A gzip stream may have several members.
                self.stream = zlib.decompressobj(GZIP_OR_ZLIB)
            try:
                inflated = self.stream.decompress(chunk, INFLATED_CHUNK_BYTES)
            except zlib.error as error:
                raise BodyError("it is not compressed as its Content-Encoding says") from error
            chunk = self.stream.unused_data if self.stream.eof else self.stream.unconsumed_tail
            yield inflated
            if not chunk and len(inflated) < INFLATED_CHUNK_BYTES:
                return


class MultipartReader:
    """This class parses a multipart body as it arrives, and stores each part as one object."""

    def __init__(self, ingest: Ingest, origin: Origin, content_type: str, study_uid: str | None) -> None:
        self.ingest = ingest
        self.origin = origin
        self.study_uid = study_uid
        header = Message()
        header["Content-Type"] = content_type
        boundary = header.get_boundary()
        part_type = header.get_param("type", "application/dicom")
        if (
            header.get_content_type() != "multipart/related"
            or not boundary
            or str(part_type).lower() != "application/dicom"
        ):
            raise MediaTypeError(
                'its type is not multipart/related; type="application/dicom", with a boundary'
            )
        self.receipts: list[Receipt] = []
        self.incoming: IncomingObject | None = None
        self.preamble: bytes | None = b""
        self.delimiter = f"--{boundary}".encode()
        self.complete = False
        self.parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin,
                "on_part_data": self._write,
                "on_part_end": self._end,
                "on_end": lambda: setattr(self, "complete", True),
            },
        )

    def write(self, chunk: bytes) -> None:
        """Parse the next chunk of the body."""
        if self.preamble is not None:  # RFC 2046 allows one, and the parser does not.
            self.preamble += chunk
            if (start := self.preamble.find(self.delimiter)) < 0:
                if len(self.preamble) > MAX_PREAMBLE_BYTES:
                    raise BodyError("its boundary is missing")
                return
            chunk = self.preamble[start:]
            self.preamble = None
        try:
            self.parser.write(chunk)
        except MultipartParseError as error:
            raise BodyError("its parts are malformed") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: BaseException | TracebackType | None) -> None:
        if self.incoming:
            self.incoming.abandon()
        if kind is None and not self.complete:
            raise BodyError("it ends before its last boundary")

    def _begin(self) -> None:
        if len(self.receipts) >= MAX_PARTS:
            raise BodyError(f"it has more than {MAX_PARTS:,} parts")
        self.incoming = IncomingObject(self.ingest)

    def _write(self, data: bytes, start: int, end: int) -> None:
        if self.incoming:
            self.incoming.write(memoryview(data)[start:end])

    def _end(self) -> None:
        if self.incoming:
            self.receipts.append(self.incoming.finish(self.origin, self.study_uid))
        self.incoming = None
