"""These codes grade a colonoscopy, whether the model or a clinician gives the grade."""

from models.codes import Code, private
from models.findings import Activity, Extent, Location

COLON = Code("71854001", "SCT", "Colon")
LOCATIONS: dict[Location, Code] = {
    "right colon": private("RIGHT-COLON", "Right colon: caecum to transverse colon"),
    "left colon": private("LEFT-COLON", "Left colon: descending and sigmoid colon"),
    "rectum": Code("34402009", "SCT", "Rectum"),
}
ACTIVITY = private("ACTIVITY", "Endoscopic activity")
ACTIVITIES: dict[Activity, Code] = {
    "none": private("NOT-ACTIVE", "No active inflammation"),
    "indeterminate": private("INDETERMINATE", "Indeterminate"),
    "active": private("ACTIVE", "Active inflammation"),
}
MAYO = private("MAYO", "Mayo endoscopic subscore")
MAYO_GRADES = [private(f"MAYO-{grade}", f"Mayo {grade}") for grade in range(4)]
EXTENT = private("EXTENT", "Montreal extent")
LEAST_EXTENT = private("LEAST-EXTENT", "Montreal extent, at least")
EXTENTS: dict[Extent, Code] = {
    "E1": private("E1", "E1, rectum"),
    "E2": private("E2", "E2, left-sided"),
    "E3": private("E3", "E3, extensive"),
}
