"""This module writes SEGs, in the form that both OHIF and highdicom read at any image size."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, Self

import highdicom as hd
from pydicom import Dataset
from pydicom.encaps import encapsulate, generate_frames
from pydicom.tag import Tag

from dicom_node import __version__
from dicom_node.imaging.headers import dataset, number, text
from dicom_node.results import codes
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
    merged,
)
from dicom_node.results.verification import DRAWN
from models.findings import Region
from models.plugins import PipelineName

SERIES_NUMBER = 9100
MAX_EVIDENCE_IMAGES = 3
MAX_FRAMES = 32
"""This bounds a SEG's size once it is decompressed."""
CACHED_MASKS = 512
"""A worker keeps so many encoded masks between their assessment and their report."""
DESCRIPTION = "Pixel spacing and position are nominal: the image has no scale"
DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "FrameLabel": "FrameContentSequence",
}
"""Frames are indexed by these attributes, each of which stands in the functional group beside it."""


class SourceImage(NamedTuple):
    """A source image is described by all that its SEG takes from its header."""

    uids: tuple[str, str, str]
    rows: int
    columns: int
    is_lossy: bool

    @classmethod
    def of(cls, header: Dataset) -> Self:
        is_lossy = text(header, "LossyImageCompression") == "01"
        return cls(instance_uids(header), number(header, "Rows"), number(header, "Columns"), is_lossy)


def segmentations(encoder: ResultEncoder) -> Iterator[ResultFile]:
    """Write a SEG for each image and kind of region. Each has its own series, of which OHIF shows one SEG.

    Every lesion is written, but the model's evidence only for the most affected images.
    """
    with_evidence = [
        still.position
        for still, finding in encoder.study.most_affected
        if finding.region and not codes.SEGMENTS[finding.region.kind].is_lesion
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
def single_frame(
    source: SourceImage, region: Region, pipeline: PipelineName, model: tuple[str, str]
) -> Dataset:
    """Build the SEG of one region, given the model's name and version. It is cached, so do not change it.

    It depends on no other image of the study, and can therefore be built as soon as its own is assessed.
    """
    name, version = map(long_string, model)
    image = anonymous_instance(PLACEHOLDER_UID, *source.uids)
    image.Rows = source.rows
    image.Columns = source.columns
    image.NumberOfFrames = 1  # highdicom refuses a source with more frames, unless they have positions.
    nominal_measures = hd.PixelMeasuresSequence(pixel_spacing=[1, 1], slice_thickness=1)
    # highdicom expects pixel measures of every source whose class can have several frames.
    image.SharedFunctionalGroupsSequence = [dataset(PixelMeasuresSequence=nominal_measures)]
    image.LossyImageCompression = "01" if source.is_lossy else "00"
    segment = codes.SEGMENTS[region.kind]
    algorithm = hd.AlgorithmIdentificationSequence(name, codes.ARTIFICIAL_INTELLIGENCE, version)
    description = hd.seg.SegmentDescription(
        segment_number=1,
        segment_label=segment.label,
        segmented_property_category=segment.category,
        segmented_property_type=segment.type,
        algorithm_type="MANUAL" if region.kind == DRAWN else "AUTOMATIC",
        algorithm_identification=None if region.kind == DRAWN else algorithm,
        anatomic_regions=[codes.EXAMINATIONS[pipeline].site],
        display_color=hd.color.CIELabColor.from_rgb(*segment.colour),
    )
    seg = hd.seg.Segmentation(
        source_images=[image],
        pixel_array=region.mask(source.rows, source.columns),
        segmentation_type="FRACTIONAL",  # OHIF garbles BINARY unless the pixel count divides by 8.
        fractional_type="OCCUPANCY",
        segment_descriptions=[description],
        content_label=re.sub(r"[^A-Z0-9]", "_", region.kind.upper())[:16],  # This is a code string.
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
    shared.PixelMeasuresSequence = nominal_measures
    return merged(seg)  # A plain data set does without highdicom's database of frames.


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
    source = SourceImage.of(first.header)
    masks = [
        single_frame(source, region, encoder.study.pipeline, encoder.study.model) for _, region in frames
    ]
    organization_uid = encoder.uid("dimensions", content_sha256=content_sha256)
    joined = dataset(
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
    encoded_frames = [next(generate_frames(mask.PixelData, number_of_frames=1)) for mask in masks]
    joined.add_new("PixelData", "OB", encapsulate(encoded_frames))
    purpose = "outline" if codes.SEGMENTS[first_region.kind].is_lesion else "evidence"
    images = f"image {first.position}" if last is first else f"images {first.position} to {last.position}"
    return encoder.file(
        "SEG",
        merged(masks[0], joined),
        f"{purpose}, {images},",
        SERIES_NUMBER + first.position,
        still=first,
        content_sha256=content_sha256,
    )


def _functional_groups(still: Still, index: int) -> Dataset:
    """Tie the SEG's frame at `index`, counted from 1, to the frame of the source that it outlines."""
    _, sop_class_uid, sop_instance_uid = instance_uids(still.header)
    source = dataset(
        ReferencedSOPClassUID=sop_class_uid,
        ReferencedSOPInstanceUID=sop_instance_uid,
        SpatialLocationsPreserved="YES",
        PurposeOfReferenceCodeSequence=[hd.sr.CodedConcept.from_code(codes.SOURCE_FOR_PROCESSING)],
    )
    if still.frame_reference:
        source.ReferencedFrameNumber = still.frame_reference
    derivation = dataset(
        SourceImageSequence=[source],
        DerivationCodeSequence=[hd.sr.CodedConcept.from_code(codes.SEGMENTATION)],
    )
    content = dataset(DimensionIndexValues=[1, index], FrameLabel=f"Image {still.position}")
    return dataset(FrameContentSequence=[content], DerivationImageSequence=[derivation])
