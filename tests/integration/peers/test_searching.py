"""A search by date finds every study, however the PACS caps its answers."""

from datetime import date

import pytest
from pynetdicom import evt

from dicom_node.imaging.headers import dataset
from dicom_node.network import retrieval
from dicom_node.network.clients.base import UnavailableError
from dicom_node.network.clients.connect import client_for
from dicom_node.settings import Settings
from tests.support.mock_peers import dimse_peer, web_peer


def studies(count):
    """Most are of one day."""
    return [
        dataset(
            StudyInstanceUID=f"1.2.{n}",
            StudyDate="20260302" if n else "20260301",
            StudyTime=f"{8 + n % 9:02}{n % 60:02}00.5",
        )
        for n in range(count)
    ]


def matching(held, query, keywords=("StudyDate", "StudyTime")):
    for keyword in keywords:
        if query.get(keyword):
            first, last = query.get(keyword).split("-")
            held = [each for each in held if first <= each.get(keyword) <= last]
    return held


def search(**address):
    settings = Settings(destinations=[{"ae_title": "PACS", **address}])
    client = client_for(settings, settings.destinations[0])
    return retrieval.studies_by_date(client, date(2026, 3, 1), date(2026, 3, 2), ["ES"])


def capped_scp(held, status, **options):
    def find(event):
        matches = matching(held, event.identifier, **options)
        for match in matches[:4]:
            yield 0xFF00, match
        if len(matches) > 4:
            yield status, None

    return dimse_peer((evt.EVT_C_FIND, find))


@pytest.mark.parametrize("status", [0xC000, 0xA700, 0])
def test_a_capped_c_find_is_narrowed(status, monkeypatch):
    if not status:  # It is capped without a word.
        monkeypatch.setattr(retrieval, "LOWEST_QUERY_LIMIT", 4)
    with capped_scp(studies(8), status) as port:
        assert len(search(host="127.0.0.1", port=port)) == 8


def test_a_search_that_cannot_be_narrowed_fails():
    with (
        capped_scp(studies(8), 0xC000, keywords=["StudyDate"]) as port,
        pytest.raises(UnavailableError, match="0xC000"),
    ):
        search(host="127.0.0.1", port=port)


@pytest.mark.parametrize("server", ["azure", "smaller pages", "413"])
def test_qido_is_paged_or_narrowed(server):
    held = studies(230 if server == "azure" else 70)

    def answer(request):
        limit = int(request.query["limit"])
        if limit > (50 if server == "smaller pages" else 200) or (
            server == "azure" and "StudyTime" in request.query
        ):
            return 400, None
        matches = matching(held, request.query)
        if server == "413" and len(matches) > 30:
            return 413, None
        page = matches[int(request.query["offset"]) :][:limit]
        return 200 if page else 204, [each.to_json_dict() for each in page]

    with web_peer(answer) as url:
        assert len(search(url=url)) == len(held)
