"""A colposcopist reports in the IFCPC's terms of 2011, and by the Swede score. No model gives either."""

from collections.abc import Mapping

from models.codes import private
from models.report_form import Entries, FormError, Item, Option, ReportForm, Score, graded


def reconcile(entries: Entries) -> Entries:
    """Refuse a zone type that contradicts the visibility of the junction."""
    if "zone" in entries and "junction" in entries:
        is_visible = entries["junction"] == "complete"
        if is_visible == (entries["zone"] == 3):
            raise FormError("The junction is completely visible in zones of type 1 and 2, and not in type 3.")
    return entries


def _ifcpc(code_value: str, title: str, meanings: Mapping[int | str, str], is_compared: bool = False) -> Item:
    options = [
        Option(value, private(f"{code_value}-{index}", meaning))
        for index, (value, meaning) in enumerate(meanings.items(), 1)
    ]
    code = private(code_value, title)
    return Item(title, code, options, "IFCPC", in_headline=True, is_compared=is_compared)


def _swede(code_value: str, title: str, meanings: list[str]) -> Item:
    code = private(code_value, f"Swede score: {title.lower()}")
    return Item(title, code, graded(code, meanings), "Swede score")


SWEDE_ITEMS = {
    "swede_uptake": _swede(
        "SWEDE-UPTAKE", "Aceto uptake", ["None or transparent", "Shady, milky", "Distinct, opaque white"]
    ),
    "swede_margins": _swede(
        "SWEDE-MARGINS",
        "Margins and surface",
        ["Diffuse", "Sharp but irregular, or satellites", "Sharp and even, or difference in level"],
    ),
    "swede_vessels": _swede("SWEDE-VESSELS", "Vessels", ["Fine, regular", "Absent", "Coarse or atypical"]),
    "swede_size": _swede(
        "SWEDE-SIZE",
        "Lesion size",
        ["Under 5 mm", "5 to 15 mm, or 2 quadrants", "Over 15 mm, 3 to 4 quadrants, or into the canal"],
    ),
    "swede_iodine": _swede(
        "SWEDE-IODINE", "Iodine staining", ["Brown", "Faintly or patchy yellow", "Distinct yellow"]
    ),
}

FORM = ReportForm(
    items={
        "adequacy": _ifcpc("ADEQUACY", "Examination", {"adequate": "Adequate", "inadequate": "Inadequate"}),
        "junction": _ifcpc(
            "JUNCTION",
            "Squamocolumnar junction",
            {"complete": "Completely visible", "partial": "Partially visible", "none": "Not visible"},
        ),
        "zone": _ifcpc("ZONE", "Transformation zone", {1: "Type 1", 2: "Type 2", 3: "Type 3"}),
        "grade": _ifcpc(
            "IFCPC",
            "IFCPC grade",
            {
                "normal": "Normal",
                "miscellaneous": "Miscellaneous",
                "non-specific": "Non-specific",
                "minor": "Grade 1 (minor)",
                "major": "Grade 2 (major)",
                "invasion": "Suspicious for invasion",
            },
            is_compared=True,
        ),
        **SWEDE_ITEMS,
    },
    scores={"swede": Score(private("SWEDE", "Swede score"), list(SWEDE_ITEMS), maximum=10)},
    reconcile=reconcile,
)
