"""This module writes SEGs, in the form that both OHIF and highdicom read at any image size."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import highdicom as hd
import imagecodecs
import numpy as np
from pydicom import Dataset
from pydicom.encaps import encapsulate
from pydicom.sr.coding import Code
from pydicom.tag import Tag

from dicom_node import __version__
from dicom_node.imaging.headers import dataset, number, text
from dicom_node.results import codes, terms
from dicom_node.results.assessment import Still
from dicom_node.results.encoder import (
    FORMATS,
    PLACEHOLDER_UID,
    PLACEHOLDERS,
    ResultEncoder,
    ResultFile,
    anonymous_instance,
    instance_uids,
    long_string,
    reference,
)
from dicom_node.results.prototypes import derived, prototype
from dicom_node.results.verification import DRAWN
from models.findings import Region, RegionKind
from models.plugins import PipelineName

SERIES_NUMBER = 9100
MAX_EVIDENCE_IMAGES = 3
MAX_FRAMES = 32
"""This bounds a SEG's size once it is decompressed."""
CACHED_MASKS = 512
"""A worker keeps so many encoded masks between their assessment and their report."""
RLE_HEADER = struct.pack("<LL56x", 1, 64)
"""A frame has one segment, which starts after these 64 bytes (PS3.5 G.5)."""
DESCRIPTION = "Pixel spacing and position are nominal: the image has no scale"
DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "FrameLabel": "FrameContentSequence",
}
"""Frames are indexed by these attributes, each of which stands in the functional group beside it."""


def segmentations(encoder: ResultEncoder) -> Iterator[ResultFile]:
    """Write a SEG for each image and kind of region. Each has its own series, of which OHIF shows one SEG.

    Every lesion is written, but the model's evidence only for the most affected images.
    """
    with_evidence = [
        still.position
        for still, finding in encoder.study.most_affected
        if finding.region and not terms.SEGMENTS[finding.region.kind].is_lesion
    ]
    left_out = set(with_evidence[MAX_EVIDENCE_IMAGES:])
    outlined = defaultdict(list)
    for still, finding in encoder.study.endorsed_findings:
        if finding.region and still.position not in left_out:
            outlined[still.path, finding.region.kind].append((still, finding.region))
    for frames in outlined.values():
        for start in range(0, len(frames), MAX_FRAMES):
            yield _segmentation(encoder, frames[start : start + MAX_FRAMES])


@lru_cache(CACHED_MASKS)
def encoded_mask(region: Region, rows: int, columns: int) -> bytes:
    """Return a region's mask as a frame in RLE Lossless, which is PackBits row by row (PS3.5 G.3.1).

    It depends on no other image of the study, and can therefore be encoded as soon as its own is assessed.
    pydicom's own encoder, and its plug-in, take ten times as long.
    """
    mask = region.mask(rows, columns)
    marked_rows = set(np.flatnonzero(mask.any(axis=1)).tolist())
    empty_row = imagecodecs.packbits_encode(bytes(columns))
    packed = [
        imagecodecs.packbits_encode(mask[row] * np.uint8(255)) if row in marked_rows else empty_row
        for row in range(rows)
    ]
    return b"".join([RLE_HEADER, *packed])


@prototype
def _empty_segmentation(kind: RegionKind, pipeline: PipelineName, model: tuple[str, str]) -> Dataset:
    """Build all of a SEG that does not depend on its image, given the model's name and version."""
    name, version = map(long_string, model)
    sop_class = FORMATS["overlay"].sop_class
    image = anonymous_instance(PLACEHOLDER_UID, PLACEHOLDER_UID, sop_class, PLACEHOLDER_UID)
    image.Rows = 1
    image.Columns = 1
    segment = terms.SEGMENTS[kind]
    algorithm = hd.AlgorithmIdentificationSequence(name, codes.ARTIFICIAL_INTELLIGENCE, version)
    description = hd.seg.SegmentDescription(
        segment_number=1,
        segment_label=segment.label,
        segmented_property_category=Code(*segment.category),
        segmented_property_type=Code(*segment.type),
        algorithm_type="MANUAL" if kind == DRAWN else "AUTOMATIC",
        algorithm_identification=None if kind == DRAWN else algorithm,
        anatomic_regions=[codes.EXAMINATIONS[pipeline].site],
        display_color=hd.color.CIELabColor.from_rgb(*segment.colour),
    )
    seg = hd.seg.Segmentation(
        source_images=[image],
        pixel_array=np.ones((1, 1), bool),
        segmentation_type="FRACTIONAL",  # OHIF garbles BINARY unless the pixel count divides by 8.
        fractional_type="OCCUPANCY",
        segment_descriptions=[description],
        content_label=re.sub(r"[^A-Z0-9]", "_", kind.upper())[:16],  # This is a code string.
        content_description=DESCRIPTION,
        omit_empty_frames=False,
        transfer_syntax_uid=FORMATS["SEG"].transfer_syntax,
        manufacturer_model_name=name,
        software_versions=__version__,
        device_serial_number="0",
        **PLACEHOLDERS,
    )
    # OHIF loads no mask without an orientation and pixel measures, and highdicom none without a spacing.
    [shared] = seg.SharedFunctionalGroupsSequence
    shared.PlaneOrientationSequence = hd.PlaneOrientationSequence("PATIENT", [1, 0, 0, 0, 1, 0])
    shared.PlanePositionSequence = hd.PlanePositionSequence("PATIENT", [0, 0, 0])
    shared.PixelMeasuresSequence = hd.PixelMeasuresSequence(pixel_spacing=[1, 1], slice_thickness=1)
    del seg.PixelData
    return seg


def _segmentation(encoder: ResultEncoder, frames: list[tuple[Still, Region]]) -> ResultFile:
    """Join the masks of one image's frames in one SEG."""
    first, first_region = frames[0]
    last, _ = frames[-1]
    content_sha256 = encoder.content_sha256(
        [
            text(first.header, keyword)
            for keyword in ("SeriesInstanceUID", "SOPInstanceUID", "Rows", "Columns")
        ],
        [(still.position, still.frame, region.model_dump_json()) for still, region in frames],
    )
    rows = number(first.header, "Rows")
    columns = number(first.header, "Columns")
    series_uid, *source = instance_uids(first.header)
    organization_uid = encoder.uid("dimensions", content_sha256=content_sha256)
    seg = derived(
        _empty_segmentation(first_region.kind, encoder.study.pipeline, encoder.study.model),
        Rows=rows,
        Columns=columns,
        LossyImageCompression="01" if text(first.header, "LossyImageCompression") == "01" else "00",
        SourceImageSequence=[reference(*source)],
        ReferencedSeriesSequence=[
            dataset(SeriesInstanceUID=series_uid, ReferencedInstanceSequence=[reference(*source)])
        ],
        # PS3.3 table A.51-2 allows the nominal geometry only with a frame of reference.
        FrameOfReferenceUID=encoder.uid("frame of reference", content_sha256=content_sha256),
        PositionReferenceIndicator="",
        DimensionOrganizationSequence=[dataset(DimensionOrganizationUID=organization_uid)],
        DimensionIndexSequence=[
            dataset(
                DimensionOrganizationUID=organization_uid,
                DimensionIndexPointer=Tag(attribute),
                FunctionalGroupPointer=Tag(group),
            )
            for attribute, group in DIMENSIONS.items()
        ],
        NumberOfFrames=len(frames),
        PerFrameFunctionalGroupsSequence=[
            _functional_groups(still, index) for index, (still, _) in enumerate(frames, 1)
        ],
    )
    masks = [encoded_mask(region, rows, columns) for _, region in frames]
    seg.add_new("PixelData", "OB", encapsulate(masks))
    purpose = "outline" if terms.SEGMENTS[first_region.kind].is_lesion else "evidence"
    images = f"image {first.position}" if last is first else f"images {first.position} to {last.position}"
    return encoder.file(
        "SEG",
        seg,
        f"{purpose}, {images},",
        SERIES_NUMBER + first.position,
        still=first,
        content_sha256=content_sha256,
    )


def _functional_groups(still: Still, index: int) -> Dataset:
    """Tie the SEG's frame at `index`, counted from 1, to the frame of the source that it outlines."""
    _, sop_class_uid, sop_instance_uid = instance_uids(still.header)
    source = derived(
        _source_image(), ReferencedSOPClassUID=sop_class_uid, ReferencedSOPInstanceUID=sop_instance_uid
    )
    if still.frame_reference:
        source.ReferencedFrameNumber = still.frame_reference
    derivation = derived(_derivation(), SourceImageSequence=[source])
    content = dataset(DimensionIndexValues=[1, index], FrameLabel=f"Image {still.position}")
    return derived(Dataset(), FrameContentSequence=[content], DerivationImageSequence=[derivation])


@prototype
def _source_image() -> Dataset:
    purpose = hd.sr.CodedConcept.from_code(codes.SOURCE_FOR_PROCESSING)
    return dataset(SpatialLocationsPreserved="YES", PurposeOfReferenceCodeSequence=[purpose])


@prototype
def _derivation() -> Dataset:
    return dataset(DerivationCodeSequence=[hd.sr.CodedConcept.from_code(codes.SEGMENTATION)])
