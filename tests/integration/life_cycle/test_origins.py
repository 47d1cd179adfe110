"""Results go back to where their study came from."""

import pytest

from tests.support.stepped import OTHER_PATIENT, Pacs, changed, small_study


@pytest.fixture
def south():
    return Pacs("SOUTH")


def test_each_of_two_sites_gets_only_its_own_patients(node, pacs, south):
    node.start(pacs, south)
    node.run(small_study(PatientName="North^Patient"))
    node.run(small_study(PatientName="South^Patient"), origin="SOUTH")
    assert [{str(each.PatientName) for each in site.received} for site in (pacs, south)] == [
        {"North^Patient"},
        {"South^Patient"},
    ]


@pytest.mark.parametrize(
    ("origin", "named"), [("SCOPE", "SCOPE"), ("account archive", "Archive"), ("PACS", "PACS")]
)
def test_another_destination_gets_them_if_its_settings_name_the_origin(node, pacs, origin, named):
    research = Pacs("RESEARCH", {"origins": [named]})
    node.start(pacs, research)
    node.run(small_study(), origin)
    assert (len(research.kind("SR")), len(pacs.kind("SR"))) == (1, origin == "PACS")


def test_the_only_destination_gets_everything_and_with_two_a_senders_results_wait(node, pacs, south, command):
    node.run(small_study(), "SCOPE")
    node.start(pacs, south)
    node.run(small_study(), "SCOPE")
    assert (node.state(1), node.state(2)) == ("delivered", "kept")
    assert "no destination gets the results of SCOPE" in node.study(2).reason

    south.options["origins"] = ["SCOPE"]
    node.start(pacs, south)
    command("retry", "--state", "kept", "--yes")
    node.run()
    assert (len(pacs.kind("SR")), len(south.kind("SR"))) == (1, 1)


def test_a_second_site_that_sends_the_same_study_gets_the_same_report(node, pacs, south):
    node.start(pacs, south)
    node.run(images := small_study())
    node.run(images, "SOUTH")
    assert [each.SOPInstanceUID for each in south.received] == [each.SOPInstanceUID for each in pacs.received]


@pytest.mark.parametrize(("flag", "filed_at"), [("--without-conflicts", "PACS"), ("--corrected", "SOUTH")])
def test_a_site_whose_images_are_left_out_gets_nothing(node, pacs, south, command, flag, filed_at):
    node.start(pacs, south)
    node.receive(images := small_study())
    node.receive(changed(images, **OTHER_PATIENT), "SOUTH")
    command("route", 1, "--as", "uc", flag)
    node.run()
    assert [site.title for site in (pacs, south) if site.received] == [filed_at]


@pytest.mark.parametrize("origin", ["PACS", "SCOPE"])
def test_what_is_owed_to_the_real_pacs_stays_owed_through_a_start_with_a_test_destination(node, pacs, origin):
    pacs.is_up = False
    node.run(small_study(), origin)
    node.receive(small_study(), origin)

    node.start(trial := Pacs("TRIAL"))
    node.run()

    assert (trial.received, node.state(1), node.state(2)) == ([], "incomplete", "incomplete")
    assert "PACS: it is not among the destinations" in node.study(2).reason
    pacs.is_up = True
    node.start(pacs)
    node.run()
    assert (len(pacs.kind("SR")), node.state(1), node.state(2)) == (2, "delivered", "delivered")


def test_a_renamed_destination_takes_over_what_is_owed_and_hears_of_retractions(node, pacs, command):
    node.run(small_study())
    pacs.is_up = False
    node.run(small_study())
    node.start(renamed := Pacs("NEW", {"former_ae_title": "PACS"}))
    command("retract", 1, "--reason", "Wrong")
    node.run()
    assert (node.state(1), node.state(2)) == ("retracted", "delivered")
    assert [each.SeriesDescription for each in renamed.kind("SR")] == [
        "AI report v1 (research use)",
        "AI report v2 (WITHDRAWAL)",
    ]


def test_a_destination_that_no_longer_names_the_origin_does_not_get_what_was_queued(node, pacs):
    research = Pacs("RESEARCH", {"origins": ["PACS"]}, is_up=False)
    node.start(pacs, research)
    node.run(small_study())
    node.start(pacs, research := Pacs("RESEARCH"))
    node.run()
    assert (research.received, node.state()) == ([], "delivered")
