from hypothesis import given
from hypothesis import strategies as st

from dicom_node.imaging.identity import Identity

values = st.sampled_from(["", "A", "B"])
identities = st.builds(Identity, *[values] * 7)


@given(identities, identities)
def test_a_conflict_does_not_depend_on_which_came_first(first, second):
    assert first.conflict_with(second) == second.conflict_with(first)
    assert first.conflict_with(first) is None


@given(identities, identities)
def test_no_correction_changes_the_id_or_a_stated_issuer(earlier, later):
    if later.conflict_with(earlier) is None:
        whole = later.completed_by(earlier)
        assert whole.patient_id == earlier.patient_id
        assert earlier.issuer in ("", whole.issuer)
        assert earlier.universal_issuer in ("", whole.universal_issuer)
