"""This module is the node's DICOMweb client (PS3.18)."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote

import httpx
from pydicom import Dataset

from dicom_node.imaging.headers import items, number, text
from dicom_node.ledger.studies.intake import Origin
from dicom_node.ledger.studies.outbox import Refusal
from dicom_node.ledger.tables import Result
from dicom_node.network import tls
from dicom_node.network.clients.base import (
    RETURN_KEYS,
    Client,
    Level,
    NotTakenError,
    RetrievalError,
    Store,
    UnavailableError,
)
from dicom_node.network.ingest import OUT_OF_RESOURCES, Ingest
from dicom_node.network.multipart import BodyError, MultipartReader

MULTIPART = 'multipart/related; type="application/dicom"'
PAGE_SIZE = 500


class DicomWebClient(Client):
    """A DICOMweb client stores by STOW-RS, searches by QIDO-RS and retrieves by WADO-RS."""

    def echo(self) -> None:
        with self._client() as client:
            # A server that only stores may know no searches, and is there all the same.
            _check_available(client.get("studies", params={"limit": 1}))

    @contextmanager
    def storing(self, results: Sequence[Result]) -> Iterator[Store]:
        with self._client() as client:
            yield partial(self._store, client)

    def find(self, accession_number: str = "", dates: str = "", modality: str = "") -> Iterator[Dataset]:
        keys = {"AccessionNumber": accession_number, "StudyDate": dates, "ModalitiesInStudy": modality}
        return self._search(
            "studies", {name: value for name, value in keys.items() if value}, "StudyInstanceUID"
        )

    def search(self, study_uid: str, level: Level = "STUDY", series_uid: str = "") -> Iterator[Dataset]:
        fields = {"includefield": ",".join(RETURN_KEYS[level])}
        if level == "STUDY":
            return self._search("studies", fields | {"StudyInstanceUID": study_uid}, "PatientID")
        series = f"studies/{quote(study_uid, '')}/series"
        path = f"{series}/{quote(series_uid, '')}/instances" if level == "IMAGE" else series
        return self._search(path, fields, RETURN_KEYS[level][0])

    def _search(self, path: str, query: dict[str, str], unique_key: str) -> Iterator[Dataset]:
        found: dict[str, Dataset] = {}
        with self._client() as client:
            while True:  # A server may give fewer than were asked for, so only an empty page is the end.
                answer = _check_available(
                    client.get(path, params=query | {"limit": PAGE_SIZE, "offset": len(found)})
                )
                if not answer.is_success:
                    raise UnavailableError(f"its search answers {answer.status_code}; check its url")
                known = len(found)
                found |= {text(each, unique_key): each for each in _data_sets(answer)}
                if len(found) == known:
                    return iter(found.values())

    def retrieve(self, study_uid: str, ingest: Ingest) -> None:
        accept = {"Accept": f"{MULTIPART}; transfer-syntax=*"}
        origin = Origin(self.peer.ae_title, str(self.peer), bulk=True)
        with (
            self._client() as client,
            client.stream("GET", f"studies/{quote(study_uid, '')}", headers=accept) as answer,
        ):
            if not _check_available(answer).is_success:
                raise RetrievalError(f"its WADO-RS answers {answer.status_code}")
            try:
                with MultipartReader(
                    ingest, origin, answer.headers.get("Content-Type", ""), study_uid
                ) as parts:
                    for chunk in answer.iter_bytes():
                        parts.write(chunk)
            except BodyError as error:
                raise RetrievalError(f"its answer is unusable: {error}") from error
        if reasons := [receipt.reason for receipt in parts.receipts if receipt.status]:
            raise RetrievalError(f"{len(reasons)} objects were refused: {reasons[0]}")
        if answer.status_code == httpx.codes.PARTIAL_CONTENT:
            raise RetrievalError("its WADO-RS gave only a part")

    def _store(self, client: httpx.Client, result: Result) -> Refusal | None:
        boundary = uuid.uuid4().hex.encode()
        content = (self.settings.spool / result.path).read_bytes()
        body = b"--%b\r\nContent-Type: application/dicom\r\n\r\n%b\r\n--%b--\r\n" % (
            boundary,
            content,
            boundary,
        )
        headers = {"Content-Type": f"{MULTIPART}; boundary={boundary.decode()}"}
        try:
            answer = _check_available(client.post("studies", content=body, headers=headers))
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise NotTakenError(_no_answer(error)) from error
        except httpx.HTTPError as error:
            raise UnavailableError(_no_answer(error)) from error
        if answer.status_code in (404, 405):
            raise NotTakenError(f"it answers {answer.status_code}; check its url")
        responses = _data_sets(answer) if "dicom+json" in answer.headers.get("Content-Type", "") else []
        for failure in items(responses[0], "FailedSOPSequence") if responses else ():
            if number(failure, "FailureReason") & 0xFF00 == OUT_OF_RESOURCES:
                raise NotTakenError("it is out of resources; check its free space")
            return Refusal(f"reason 0x{number(failure, 'FailureReason'):04X}")
        if not answer.is_success:
            return Refusal(f"it answers {answer.status_code}")
        if "html" in answer.headers.get("Content-Type", ""):  # It may be a proxy's login page.
            raise NotTakenError("it answers with a web page; check its url")
        return None

    @contextmanager
    def _client(self) -> Iterator[httpx.Client]:
        peer = self.peer
        headers = {"Accept": "application/dicom+json"}
        if peer.token:
            headers["Authorization"] = f"Bearer {peer.token}"
        try:
            with httpx.Client(
                base_url=str(peer.url),
                auth=(peer.user, peer.password) if peer.user else None,
                headers=headers,
                verify=tls.context(self.settings.tls) if str(peer.url).startswith("https") else False,
                timeout=httpx.Timeout(120, connect=5),
                trust_env=False,  # A proxy from the environment is no configured peer.
            ) as client:
                yield client
        except httpx.HTTPError as error:
            raise UnavailableError(_no_answer(error)) from error


def _no_answer(error: httpx.HTTPError) -> str:
    advice = "check tls.authority" if "CERTIFICATE" in str(error) else "check its url, and that it is running"
    return f"it does not answer ({type(error).__name__}); {advice}"


def _data_sets(answer: httpx.Response) -> list[Dataset]:
    try:
        content = answer.json() if answer.content else []
        return [Dataset.from_json(each) for each in (content if isinstance(content, list) else [content])]
    except Exception as error:  # pydicom has no one error for malformed JSON.
        raise UnavailableError("its answer is not DICOM JSON; check its url") from error


def _check_available(answer: httpx.Response) -> httpx.Response:
    """Return the answer, unless its status shows that the peer is of no use for now."""
    if answer.status_code in (401, 403):
        raise NotTakenError(f"it answers {answer.status_code}; check its token, or user and password")
    if answer.is_redirect or answer.status_code == 429 or answer.status_code > 501:
        is_in_doubt = answer.status_code in (502, 504)  # A gateway may have passed the request on.
        error = UnavailableError if is_in_doubt else NotTakenError
        raise error(f"it answers {answer.status_code}; check its url and its log")
    return answer
