"""A gastroenterologist grades a colonoscopy by the Mayo subscore, the Montreal extent and the UCEIS."""

from models.codes import private
from models.findings import EXTENT_UP_TO, Location, Summary
from models.report_form import Entries, FormError, Item, Option, ReportForm, Score, graded
from models.uc import codes

SEGMENT_ITEMS: dict[Location, str] = {
    "right colon": "mayo_right_colon",
    "left colon": "mayo_left_colon",
    "rectum": "mayo_rectum",
}
MAYO_OPTIONS = [Option(grade, code) for grade, code in enumerate(codes.MAYO_GRADES)]


def model_entries(summary: Summary) -> Entries:
    """Fill in the form with the model's grades, so that a clinician can accept it as it stands."""
    if not (inflammation := summary.inflammation):
        return {}
    entries: dict[str, int | str] = {"activity": inflammation.grade.activity}
    if inflammation.grade.mayo is not None:
        entries["mayo"] = inflammation.grade.mayo
    detailed = dict(entries)
    for location, grade in inflammation.segments.items():
        if grade.mayo is not None:
            detailed[SEGMENT_ITEMS[location]] = grade.mayo
    # An extent that is only a lower bound is left for the clinician to state.
    if inflammation.extent and not inflammation.may_reach_further:
        detailed["extent"] = inflammation.extent
    # The model grades the colon and its segments separately. Where they disagree, the colon's grade stands.
    try:
        return reconcile(detailed)
    except FormError:
        return entries


def reconcile(entries: Entries) -> Entries:
    """Work out the subscore, the activity and the extent from the segments, and refuse what contradicts."""
    complete = dict(entries)
    segments = {location: int(entries[name]) for location, name in SEGMENT_ITEMS.items() if name in entries}
    worst = max(segments.values(), default=0)
    is_whole_colon = len(segments) == len(SEGMENT_ITEMS)
    if worst or is_whole_colon:
        mayo = int(complete.setdefault("mayo", worst))
        if mayo < worst or (is_whole_colon and mayo != worst):
            raise FormError(f"The Mayo subscore is {mayo}, but the worst segment has {worst}.")
    if "mayo" in complete:
        activity = "active" if complete["mayo"] else "none"
        if complete.setdefault("activity", activity) != activity:
            raise FormError("Active inflammation means Mayo 1 or more, and no active inflammation Mayo 0.")
    if worst:
        least_extent = next(EXTENT_UP_TO[location] for location, grade in segments.items() if grade)
        if is_whole_colon:
            complete.setdefault("extent", least_extent)
        if str(complete.get("extent", least_extent)) < least_extent:
            raise FormError(f"The inflamed segments give an extent of at least {least_extent}.")
    return complete


def _uceis(code_value: str, title: str, meanings: list[str]) -> Item:
    code = private(code_value, f"UCEIS {title.lower()}")
    return Item(title, code, graded(code, meanings), "UCEIS")


UCEIS_ITEMS = {
    "uceis_vascular": _uceis(
        "UCEIS-VASCULAR", "Vascular pattern", ["Normal", "Patchy obliteration", "Obliterated"]
    ),
    "uceis_bleeding": _uceis(
        "UCEIS-BLEEDING", "Bleeding", ["None", "Mucosal", "Luminal, mild", "Luminal, moderate or severe"]
    ),
    "uceis_ulcers": _uceis(
        "UCEIS-ULCERS", "Erosions and ulcers", ["None", "Erosions", "Superficial ulcer", "Deep ulcer"]
    ),
}

FORM = ReportForm(
    items={
        "activity": Item(
            "Endoscopic activity",
            codes.ACTIVITY,
            [Option(*pair) for pair in codes.ACTIVITIES.items()],
            "Whole colon",
            codes.COLON,
            in_headline=True,
            follows=["mayo", *SEGMENT_ITEMS.values()],
        ),
        "mayo": Item(
            "Endoscopic subscore",
            codes.MAYO,
            MAYO_OPTIONS,
            "Whole colon",
            codes.COLON,
            in_headline=True,
            is_compared=True,
            follows=["activity", *SEGMENT_ITEMS.values()],
        ),
        "extent": Item(
            "Montreal extent",
            codes.EXTENT,
            [Option(*pair) for pair in codes.EXTENTS.items()],
            "Whole colon",
            in_headline=True,
            is_compared=True,
            follows=["activity", *SEGMENT_ITEMS.values()],
        ),
        **{
            name: Item(
                location.capitalize(), codes.MAYO, MAYO_OPTIONS, "By segment", codes.LOCATIONS[location]
            )
            for location, name in SEGMENT_ITEMS.items()
        },
        **UCEIS_ITEMS,
    },
    scores={"uceis": Score(private("UCEIS", "UCEIS"), list(UCEIS_ITEMS), maximum=8)},
    model_entries=model_entries,
    main_item="activity",
    reconcile=reconcile,
)
