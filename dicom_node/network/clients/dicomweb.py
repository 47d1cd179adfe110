"""This module is the node's DICOMweb client (PS3.18)."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote

import httpx2
from pydicom import Dataset

from dicom_node.imaging.headers import items, number, text
from dicom_node.ledger.studies.intake import Origin
from dicom_node.ledger.studies.outbox import Answer, Refusal, StorageWarning
from dicom_node.ledger.tables import Result
from dicom_node.network import tls
from dicom_node.network.clients.base import (
    RETURN_KEYS,
    WHOLE_STUDY,
    CappedSearchError,
    Client,
    Level,
    NotTakenError,
    Part,
    RetrievalError,
    Store,
    UnavailableError,
)
from dicom_node.network.clients.oauth import ClientCredentials
from dicom_node.network.clients.statuses import read_failure
from dicom_node.network.ingest import Ingest
from dicom_node.network.multipart import BodyError, MultipartReader
from dicom_node.periodic import report_progress

MULTIPART = 'multipart/related; type="application/dicom"'
PAGE_SIZE = 200
"""Azure's DICOM service refuses a larger one."""
SMALLEST_PAGE_SIZE = 10
# These are failure reasons of Azure's DICOM service.
ALREADY_STORED = 45070
BEING_STORED = 45071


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

    def find(self, **keys: str) -> Iterator[Dataset]:
        return self._search("studies", keys, "StudyInstanceUID")

    def search(self, study_uid: str, level: Level = "STUDY", series_uid: str = "") -> Iterator[Dataset]:
        fields = {"includefield": ",".join(RETURN_KEYS[level])}
        if level == "STUDY":
            return self._search("studies", fields | {"StudyInstanceUID": study_uid}, "PatientID")
        series = f"studies/{quote(study_uid, '')}/series"
        path = f"{series}/{quote(series_uid, '')}/instances" if level == "IMAGE" else series
        return self._search(path, fields, RETURN_KEYS[level][0])

    def _search(self, path: str, query: dict[str, str], unique_key: str) -> Iterator[Dataset]:
        found: dict[str, Dataset] = {}
        page = {"limit": PAGE_SIZE, "offset": 0}
        with self._client() as client:
            while True:  # A server may give fewer than were asked for, so only an empty page is the end.
                answer = _check_available(client.get(path, params={**query, **page}))
                if answer.status_code in (400, 413) and page["limit"] > SMALLEST_PAGE_SIZE:
                    page["limit"] //= 2
                    continue
                if answer.status_code == 413:
                    raise CappedSearchError("its search answers 413; raise its limit", list(found.values()))
                if not answer.is_success:
                    raise UnavailableError(f"its search answers {answer.status_code}; check its url")
                matches = _data_sets(answer)
                known = len(found)
                found |= {text(each, unique_key): each for each in matches}
                if len(found) == known:
                    return iter(found.values())
                page["offset"] += len(matches)

    def retrieve(self, study_uid: str, ingest: Ingest, parts: Sequence[Part] = WHOLE_STUDY) -> None:
        faults = []
        with self._client() as client:
            for part in parts:
                try:
                    self._retrieve_part(client, study_uid, part, ingest)
                except RetrievalError as error:
                    faults.append(error)
        if faults:
            raise faults[0]

    def _retrieve_part(self, client: httpx2.Client, study_uid: str, part: Part, ingest: Ingest) -> None:
        levels = {"studies": study_uid, "series": part.series_uid, "instances": part.sop_instance_uid}
        path = "/".join(f"{level}/{quote(uid, '')}" for level, uid in levels.items() if uid)
        accept = {"Accept": f"{MULTIPART}; transfer-syntax=*"}
        origin = Origin(self.peer.ae_title, str(self.peer), bulk=True)
        with client.stream("GET", path, headers=accept) as answer:
            if not _check_available(answer).is_success:
                raise RetrievalError(f"its WADO-RS answers {answer.status_code}")
            try:
                with MultipartReader(
                    ingest, origin, answer.headers.get("Content-Type", ""), study_uid
                ) as parts:
                    for chunk in answer.iter_bytes():
                        parts.write(chunk)
                        report_progress()
            except BodyError as error:
                raise RetrievalError(f"its answer is unusable: {error}") from error
        if reasons := [receipt.reason for receipt in parts.receipts if receipt.status]:
            raise RetrievalError(f"{len(reasons)} objects were refused: {reasons[0]}")
        if answer.status_code == httpx2.codes.PARTIAL_CONTENT:
            raise RetrievalError("its WADO-RS gave only a part")

    def _store(self, client: httpx2.Client, result: Result) -> Answer:
        boundary = uuid.uuid4().hex.encode()
        path = self.settings.spool / result.path
        content = path.read_bytes()
        body = b"--%b\r\nContent-Type: application/dicom\r\n\r\n%b\r\n--%b--\r\n" % (
            boundary,
            content,
            boundary,
        )
        headers = {"Content-Type": f"{MULTIPART}; boundary={boundary.decode()}"}
        try:
            answer = _check_available(client.post("studies", content=body, headers=headers))
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise NotTakenError(_no_answer(error)) from error
        except httpx2.HTTPError as error:
            raise UnavailableError(_no_answer(error)) from error
        if answer.status_code in (404, 405):
            raise NotTakenError(f"it answers {answer.status_code}; check its url")
        responses = _data_sets(answer) if "dicom+json" in answer.headers.get("Content-Type", "") else []
        response = responses[0] if responses else Dataset()
        for failure in items(response, "FailedSOPSequence"):
            reason = number(failure, "FailureReason")
            if reason == ALREADY_STORED:  # The UIDs derive from the content, so it is the same result.
                return StorageWarning("it had the result already")
            if reason == BEING_STORED:
                return Refusal("it is still storing an earlier copy", transient=True)
            return read_failure(reason, result, path)
        if not answer.is_success:
            return Refusal(f"it answers {answer.status_code}", transient=answer.status_code in (408, 500))
        if "html" in answer.headers.get("Content-Type", ""):  # It may be a proxy's login page.
            raise NotTakenError("it answers with a web page; check its url")
        for stored in items(response, "ReferencedSOPSequence"):
            if warning := number(stored, "WarningReason"):
                return StorageWarning(f"status 0x{warning:04X}")
        return None

    @cached_property
    def _client_credentials(self) -> ClientCredentials:
        return ClientCredentials(self.peer, self._connection_options())

    def _connection_options(self) -> dict[str, Any]:
        peer = self.peer
        uses_tls = any(str(url).startswith("https") for url in (peer.url, peer.token_url))
        return {
            "verify": tls.context(self.settings.tls) if uses_tls else False,
            "timeout": httpx2.Timeout(120, connect=5),
            "proxy": peer.proxy,
            "trust_env": False,  # A proxy from the environment is no configured peer.
        }

    @contextmanager
    def _client(self) -> Iterator[httpx2.Client]:
        peer = self.peer
        headers = {"Accept": "application/dicom+json"}
        if peer.token:
            headers["Authorization"] = f"Bearer {peer.token}"
        password = (peer.user, peer.password) if peer.user else None
        auth = self._client_credentials if peer.token_url else password
        options = self._connection_options()
        try:
            with httpx2.Client(base_url=str(peer.url), auth=auth, headers=headers, **options) as client:
                yield client
        except httpx2.HTTPError as error:
            raise UnavailableError(_no_answer(error)) from error


def _no_answer(error: httpx2.HTTPError) -> str:
    advice = "check tls.authority" if "CERTIFICATE" in str(error) else "check its url, and that it is running"
    return f"it does not answer ({type(error).__name__}); {advice}"


def _data_sets(answer: httpx2.Response) -> list[Dataset]:
    try:
        content = answer.json() if answer.content else []
        return [Dataset.from_json(each) for each in (content if isinstance(content, list) else [content])]
    except Exception as error:  # pydicom has no one error for malformed JSON.
        raise UnavailableError("its answer is not DICOM JSON; check its url") from error


def _check_available(answer: httpx2.Response) -> httpx2.Response:
    """Return the answer, unless its status shows that the peer is of no use for now."""
    if answer.status_code in (401, 403):
        raise NotTakenError(f"it answers {answer.status_code}; check its token, or user and password")
    if answer.status_code == 407:
        raise NotTakenError("its proxy answers 407; check the user and password in proxy")
    if answer.is_redirect or answer.status_code == 429 or answer.status_code > 501:
        is_in_doubt = answer.status_code in (502, 504)  # A gateway may have passed the request on.
        error = UnavailableError if is_in_doubt else NotTakenError
        raise error(f"it answers {answer.status_code}; check its url and its log")
    return answer
