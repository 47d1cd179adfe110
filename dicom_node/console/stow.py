"""STOW-RS (PS3.18 10.5): images arrive over HTTP, from a program with a token."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from dicom_node.console.auth.access import Visitor, allowed
from dicom_node.imaging.headers import dataset
from dicom_node.ledger.studies.intake import Origin
from dicom_node.network.ingest import Ingest
from dicom_node.network.multipart import BodyError, Inflater, MediaTypeError, MultipartReader
from dicom_node.network.receipts import OUT_OF_RESOURCES, PROCESSING_FAILURE, Receipt

router = APIRouter(prefix="/dicomweb", tags=["DICOMweb"])
Sender = Annotated[Visitor, allowed("send images")]


@router.post("/studies")
async def store_instances(request: Request, visitor: Sender) -> Response:
    """Takes `multipart/related; type="application/dicom"`, and answers in DICOM JSON."""
    return await _store(request, visitor, None)


@router.post("/studies/{study_uid}")
async def store_instances_of_study(request: Request, visitor: Sender, study_uid: str) -> Response:
    """The same, but refuses instances of any other study."""
    return await _store(request, visitor, study_uid)


async def _store(request: Request, visitor: Visitor, study_uid: str | None) -> Response:
    ingest: Ingest = request.app.state.ingest
    origin = Origin(visitor.actor, visitor.actor, detail={"address": visitor.address})
    try:
        inflater = Inflater(request.headers.get("Content-Encoding", ""))
        with MultipartReader(ingest, origin, request.headers.get("Content-Type", ""), study_uid) as parts:
            async for chunk in request.stream():
                await run_in_threadpool(_write, parts, inflater, chunk)
    except (BodyError, ClientDisconnect) as error:
        status = 415 if isinstance(error, MediaTypeError) else 400
        raise HTTPException(status, f"The request is unusable: {error}. Send it again.") from error
    return _answer(parts.receipts)


def _write(parts: MultipartReader, inflater: Inflater, chunk: bytes) -> None:
    for inflated in inflater.inflate(chunk):
        parts.write(inflated)


def _answer(receipts: list[Receipt]) -> Response:
    answer = dataset(RetrieveURL="", ReferencedSOPSequence=[], FailedSOPSequence=[])
    for receipt in receipts:
        item = dataset(
            ReferencedSOPClassUID=receipt.sop_class_uid, ReferencedSOPInstanceUID=receipt.sop_instance_uid
        )
        if receipt.status:
            item.FailureReason = receipt.status
            item.ErrorComment = receipt.reason[:64]
        (answer.FailedSOPSequence if receipt.status else answer.ReferencedSOPSequence).append(item)
    status = 409 if not answer.ReferencedSOPSequence else 202 if answer.FailedSOPSequence else 200
    if any(receipt.status in (OUT_OF_RESOURCES, PROCESSING_FAILURE) for receipt in receipts):
        status = 503  # So that the sender tries again.
    return Response(answer.to_json(), status, media_type="application/dicom+json")
