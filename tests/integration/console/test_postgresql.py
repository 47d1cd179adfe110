from benchmarks.console import PAGES, fill
from tests.support.consoles import Console


def test_every_page_and_change_works_on_postgresql(postgresql_url, tmp_path):
    with Console(tmp_path, database_url=postgresql_url) as console:
        fill(console, 1000)
        client = console.program("administrator")
        assert {path: client.get(path).status_code for path in PAGES} == dict.fromkeys(PAGES, 200)
        assert [study["id"] for study in client.get("/api/studies?q=a00000999").json()["studies"]] == [999]

        limited = {"name": "limited", "role": "reviewer", "origins": ["ELSEWHERE"]}
        token = client.post("/api/accounts/tokens", json=limited).json()["secret"]
        elsewhere = console.client(Authorization=f"Bearer {token}")
        assert {elsewhere.get(path).status_code for path in PAGES} <= {200, 403, 404}
        assert elsewhere.get("/api/studies").json()["counts"] == {}

        first, second = client.get("/api/review?limit=2").json()
        verdict = {"frames": [{"image_id": first["frame"]["image_id"]}], "labels": {"mayo": 1}}
        client.post(f"/api/studies/{first['study_id']}/reviews", json=verdict).raise_for_status()
        assert client.get("/api/review?limit=1").json() == [second]
        result = {"accession_number": "a00000003", "patient_id": "P0000003", "hpv": "pos"}
        assert "anew: 1" in client.post("/api/clinical", json=[result]).json()["message"]
