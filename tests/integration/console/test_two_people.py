"""Two people, or two tabs, use the console at once, in a browser and over a slow network."""

from playwright.sync_api import expect

from dicom_node.ledger import accounts
from tests.support.consoles import page_at, slow_down, wait_for_picture

expect.set_options(timeout=30_000)


def type_quickly(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_two_reviewers_get_different_images_keep_their_labels_and_see_a_disagreement(console, browser):
    number = console.studies["colonoscopy"]
    with (
        page_at(browser, console.add_person("reviewer", "first")) as first,
        page_at(browser, console.add_person("reviewer", "second")) as second,
    ):
        for page in first, second:
            page.goto("/review/next")
        assert first.url != second.url

        first.clock.install()
        for page in first, second:
            page.goto(f"/studies/{number}/review")
            wait_for_picture(page, 1)
            slow_down(page)
        type_quickly(first, "r", "u", "2", "l", "1", "3")
        expect(first.locator("#saving")).to_be_hidden()
        captions = ["Mayo 2 · right colon", "Mayo 1 · left colon", "Mayo 3", "", ""]
        expect(first.locator(".labelled")).to_have_text(captions)
        type_quickly(second, "0", "ArrowLeft")
        expect(second.locator("#reviewed")).to_contain_text("The reviewers disagree")
        expect(second.locator("[aria-pressed=true]")).to_have_text(["N No", "0"])

        first.locator(".strip a").first.click()
        first.clock.fast_forward(3000)
        expect(first.locator("#reviewed p")).to_contain_text(["You, ", "second, ", "disagree"])

        first.route("**/reviews", lambda route: route.abort())
        type_quickly(first, "3")
        expect(first.locator("#unsaved")).to_have_text("Not saved: image 1. Label again.")

    frame = console.program("viewer").get(f"/api/studies/{number}").json()["frames"][0]
    authors = {each["reviewer"]: each["mayo"] for each in frame["reviews"]}
    assert authors == {"account first": 2, "account second": 0}
    assert frame["disputed"] == ["uc", "mayo"]
    assert frame["review"]["summary"] == ["right colon"]


def test_a_card_updates_under_an_open_form_whose_stale_action_is_refused_once(console, browser):
    colleague, number = console.program("administrator"), console.studies["colonoscopy"]
    with page_at(browser, console.add_person("administrator")) as page:
        page.clock.install()
        page.goto(f"/studies/{number}")
        frames = colleague.get(f"/api/studies/{number}").json()["frames"]
        worst = max(frames[:4], key=lambda frame: (frame["caption"], [*frame["measurements"].values()][-1]))
        expect(page.locator("#place")).to_have_text(f"Image {worst['position']} of 5")
        expect(page.locator(".strip .grade").first).to_have_text("Mayo 0")
        page.locator(".bars a").first.click()
        expect(page.locator("#place")).to_have_text("Image 1 of 5")

        page.get_by_text("Retract…").click()
        page.keyboard.press("Escape")
        expect(page.locator(".popup[open]")).to_have_count(0)
        page.get_by_text("Retract…").click()
        reason = page.locator(".popup[open]").get_by_label("Reason")
        reason.fill("Wrong examination")
        slow_down(page)
        colleague.post(f"/api/studies/{number}/training", json={"for_training": True})
        colleague.post(f"/api/studies/{number}/retry")
        page.clock.fast_forward(3000)
        expect(page.locator(".report .tag").first).to_have_text("Receiving")
        expect(reason).to_have_value("Wrong examination")
        expect(reason).to_be_focused()
        with page.expect_response(f"**/studies/{number}"):
            page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("has changed since you looked")
        page.get_by_role("button", name="Retract", exact=True).click()
        expect(page.locator(".report .tag").first).to_have_text("Retracted")

        page.get_by_label("Examination", exact=True).select_option("Colposcopy")
        colleague.post(f"/api/studies/{number}/route", json={"pipeline": "uc"})
        page.clock.fast_forward(3000)
        expect(page.locator(".report .tag").first).to_have_text("Receiving")


def test_links_tokens_and_logging_out_across_tabs(console, browser):
    spent = console.add_person("administrator")
    lab = console.program("sender")
    with page_at(browser, spent) as page:
        page.goto("/accounts")
        questions = []
        page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
        page.locator("#add-program").get_by_label("Name").fill("Sender-Program")
        page.get_by_role("button", name="Make a token").click()
        assert questions == ["sender-program has a token, which will stop working. Replace it?"]
        assert lab.post("/api/clinical", json=[]).status_code == 200

        page.goto("/studies/1")
        newer = page.context.new_page()
        newer.goto(spent)
        newer.get_by_role("button", name="Log in").click()
        expect(newer.get_by_text("has been used")).to_be_visible()
        with console.ledger.write() as session:
            code = accounts.invite(session, accounts.named(session, "administrator"), "test")
        newer.goto(f"/welcome#{code}")
        expect(newer.get_by_text("has been used")).to_be_hidden()
        newer.get_by_role("button", name="Log in").click()
        newer.wait_for_url("/password")

        page.get_by_role("button", name="Log out").click()
        for tab in page, newer:
            tab.wait_for_url("/login*")
        assert page.request.get("/api/studies").status == 401
