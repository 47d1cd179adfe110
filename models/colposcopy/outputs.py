"""This module names the outputs that a colposcopy bundle may serve."""

from models.findings import RegionKind, Stain

LSIL = "LSIL+ probability"
AREAS: dict[Stain, str] = {"acetic": "Acetowhite area", "iodine": "Iodine-negative area"}
HSIL_SITES: dict[Stain, str] = {"acetic": "HSIL sites, acetic", "iodine": "HSIL sites, iodine"}

PPV = "PPV"
"""The figure of this name is reported with each biopsy site."""

REGION_KINDS: dict[Stain, RegionKind] = {"acetic": "acetowhite", "iodine": "iodine_negative"}
