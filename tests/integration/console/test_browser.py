from playwright.sync_api import expect
from sqlalchemy import delete

from dicom_node.ledger.studies import actions, findings
from dicom_node.ledger.tables import Credential, Study
from tests.support.consoles import PASSWORD, Console, page_at, wait_for_picture

PAGES = ["/", "/review", "/clinical", "/models", "/devices", "/health", "/accounts", "/password", "/api/docs"]
PAGES += ["/rooms"]

expect.set_options(timeout=30_000)


def test_every_page_fits_a_phone_and_a_desk_empty_and_full(console, browser, tmp_path):
    studies = [f"/studies/{number}" for number in console.studies.values()]
    with Console(tmp_path / "empty") as empty:
        for each, paths in (
            (empty, PAGES),
            (console, [*PAGES, *studies, f"{studies[0]}/review", f"{studies[0]}/audit"]),
        ):
            with page_at(browser, each.add_person("administrator")) as page:
                for path in paths:
                    assert page.goto(path).status == 200
                    for width in 360, 1440:
                        page.set_viewport_size({"width": width, "height": 800})
                        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
                    assert page.evaluate("[...document.images].every(i => i.naturalWidth || !i.complete)")


def test_review_by_keyboard(console, browser):
    number = console.studies["colonoscopy"]
    with page_at(browser, console.add_person("reviewer")) as page:
        page.goto(f"/studies/{number}/review")
        for key in ["Shift+ArrowRight", "Shift+ArrowRight", "l"]:
            page.keyboard.press(key)
        expect(page.locator(".labelled")).to_have_text(["left colon"] * 3 + [""] * 2)
        for key in ["ArrowLeft", "ArrowLeft", "h"]:
            page.keyboard.press(key)
        expect(page.locator("#finding")).to_be_hidden()
        page.keyboard.press("h")
        for position, keys in enumerate([["Enter"], ["2"], [" "], ["n", "Enter"], ["x"]], 1):
            wait_for_picture(page, position)
            for key in keys:
                page.keyboard.press(key)
        expect(page.get_by_role("status")).to_contain_text("last image")
        expect(page.locator("#saving")).to_be_hidden()

        page.goto("/review")
        page.get_by_role("link", name="Start reviewing").click()
        wait_for_picture(page, 3)
        page.keyboard.press("u")
        page.keyboard.press(" ")
        expect(page.get_by_text("Nothing to review")).to_be_visible()

    with console.ledger.read() as session:
        saved = findings.labels(session, session.get(Study, number))
    assert [(each.labels, each.unclear) for _, each in sorted(saved.items())] == [
        ({"uc": False, "mayo": 0, "location": "left colon"}, False),
        ({"uc": True, "mayo": 2, "location": "left colon"}, False),
        ({"uc": True, "location": "left colon"}, False),
        ({"uc": False}, False),
        ({}, True),
    ]


def test_overlays_switch_and_forms_save(console, browser):
    with page_at(browser, console.add_person("administrator")) as page:
        page.goto(f"/studies/{console.studies['colposcopy']}#2")
        expect(page.locator("#stage img:visible")).to_have_count(3)
        page.get_by_label("Biopsy sites").uncheck()
        expect(page.locator("#stage img:visible")).to_have_count(2)
        page.get_by_label("Cytology").select_option("HSIL")
        page.get_by_role("button", name="Save").click()
        expect(page.get_by_text("This report may be out of date")).to_be_visible()
        expect(page.get_by_label("Cytology")).to_have_value("HSIL")

        page.goto("/clinical")
        export = {"name": "lab.csv", "mimeType": "text/csv", "buffer": b"Accession,PID,HPV\nA7,200,maybe\n"}
        page.get_by_label("File").set_input_files(export)
        page.get_by_role("button", name="Import").click()
        expect(page.get_by_text("line 2: 'maybe' is not understood")).to_be_visible()

        page.goto(f"/studies/{console.studies['held']}")
        page.get_by_label("Examination").select_option("Colonoscopy")
        page.get_by_role("button", name="Route").click()
        expect(page.locator(".report .tag")).to_have_text("Receiving")


def test_the_worklist_follows_the_node_until_the_session_ends(console, browser):
    with page_at(browser, console.add_person("viewer")) as page:
        page.clock.install()
        page.goto("/")
        expect(page.get_by_role("link", name="Needs attention 1")).to_be_visible()
        with console.ledger.write() as session:
            actions.route(session, session.get(Study, console.studies["held"]), "uc", "test")
        page.clock.fast_forward(3000)
        expect(page.get_by_role("link", name="In progress 1")).to_be_visible()

        with console.ledger.write() as session:
            session.execute(delete(Credential))
        page.clock.fast_forward(3000)
        page.wait_for_url("/login?next=%2F")
        page.get_by_label("Name").fill("viewer")
        page.get_by_label("Password").fill(PASSWORD)
        assert "MÜLLER" not in page.content()
        page.keyboard.press("Enter")
        expect(page.get_by_text("MÜLLER, TEST")).to_be_visible()


def test_an_administrator_acts_on_ticked_studies_while_the_list_changes(console, browser):
    numbers = console.studies
    with page_at(browser, console.add_person("administrator")) as page:
        page.on("dialog", lambda dialog: dialog.accept())
        page.clock.install()
        page.goto("/")
        expect(page.locator("#bulk")).to_be_hidden()
        for name in "held", "colonoscopy":
            page.get_by_label(f"Select study {numbers[name]}").check()
        with console.ledger.write() as session:  # Somebody else, meanwhile.
            actions.retry(session, session.get(Study, numbers["colposcopy"]), "test")
        page.clock.fast_forward(3000)
        expect(page.get_by_role("link", name="In progress 1")).to_be_visible()
        expect(page.locator("[data-study]:checked")).to_have_count(2)
        page.get_by_label("Action").select_option("Route")
        page.get_by_label("Route to").select_option("Colonoscopy")
        page.get_by_role("button", name="Apply").click()
        expect(page.get_by_role("status")).to_contain_text("Done for 1 of 2 studies. Study 1 is kept.")

        page.goto("/?state=receiving&limit=1")
        page.get_by_label("Select all on this page").check()
        page.get_by_label("Studies").select_option("all")
        page.get_by_label("Action").select_option("Discard")
        page.get_by_role("button", name="Apply").click()
        expect(page.get_by_role("status")).to_contain_text("Done for 2 of 2 studies.")

        page.goto(f"/studies/{numbers['colonoscopy']}")
        page.get_by_text("Erase patient…").click()
        page.locator(".popup[open]").get_by_label("Reason").fill("Request 12")
        page.get_by_role("button", name="Erase patient").click()
        expect(page.get_by_role("status")).to_contain_text("The patient is erased. Studies: 1.")
        assert "MÜLLER" not in page.content()
