"""SEGs, in the form that OHIF draws correctly at any image size."""

import struct
from collections import defaultdict
from collections.abc import Iterator

import cv2
import numpy as np

from dicom_node.imaging.headers import text
from dicom_node.results import codes
from dicom_node.results.assessment import Still, StudyAssessment
from dicom_node.results.encoding import EIGHT_BITS, encode
from dicom_node.results.filing import Filing, ResultFile
from dicom_node.results.sr.content import concept, reference
from models.findings import Mask, Region

SERIES_NUMBER = 9100
MAX_FRAMES = 32
"""Bounds a SEG's size once it is decompressed."""
DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "FrameLabel": "FrameContentSequence",
}


def segmentations(filing: Filing) -> Iterator[ResultFile]:
    """One for each image and kind of region, in a series of its own, since OHIF shows one SEG per series."""
    outlined = defaultdict(list)
    for still, finding in filing.study.findings:
        if finding.region:
            outlined[still.path, finding.region.kind].append((still, finding.region))
    for frames in outlined.values():
        for start in range(0, len(frames), MAX_FRAMES):
            yield _segmentation(filing, frames[start : start + MAX_FRAMES])


def _segmentation(filing: Filing, frames: list[tuple[Still, Region]]) -> ResultFile:
    (still, region), last = frames[0], frames[-1][0]
    source = still.header
    segment = codes.SEGMENTS[region.kind]
    content_sha256 = filing.content_sha256(
        [text(source, keyword) for keyword in ("SeriesInstanceUID", "SOPInstanceUID", "Rows", "Columns")],
        [(each.position, each.frame, outline.model_dump_json()) for each, outline in frames],
    )
    organization = filing.uid("dimensions", content_sha256=content_sha256)
    images = f"image {still.position}" if last is still else f"images {still.position} to {last.position}"
    return filing.file(
        "SEG",
        f"{'outline' if segment.is_lesion else 'evidence'}, {images},",
        still,
        content_sha256,
        SeriesNumber=SERIES_NUMBER + still.position,
        ImageType=["DERIVED", "PRIMARY"],
        ContentLabel=region.kind.upper(),
        ContentDescription="",
        ContentCreatorName="",
        # OHIF garbles BINARY unless the pixel count divides by 8.
        SegmentationType="FRACTIONAL",
        SegmentationFractionalType="OCCUPANCY",
        MaximumFractionalValue=255,
        SegmentsOverlap="NO",
        SegmentSequence=[_segment(filing.study, segment)],
        SourceImageSequence=[reference(source)],
        ReferencedSeriesSequence=[
            encode(
                SeriesInstanceUID=text(source, "SeriesInstanceUID"),
                ReferencedInstanceSequence=[reference(source)],
            )
        ],
        DimensionOrganizationSequence=[encode(DimensionOrganizationUID=organization)],
        DimensionIndexSequence=[
            encode(
                DimensionOrganizationUID=organization,
                DimensionIndexPointer=index,
                FunctionalGroupPointer=group,
            )
            for index, group in DIMENSIONS.items()
        ],
        SharedFunctionalGroupsSequence=[
            encode(
                SegmentIdentificationSequence=[encode(ReferencedSegmentNumber=1)],
                # Without these two OHIF does not load the mask. A pixel spacing would invent millimetres.
                PlaneOrientationSequence=[encode(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
                PixelMeasuresSequence=[encode(SliceThickness=1)],
            )
        ],
        PerFrameFunctionalGroupsSequence=[_frame(each, index) for index, (each, _) in enumerate(frames, 1)],
        NumberOfFrames=len(frames),
        Rows=source.Rows,
        Columns=source.Columns,
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        **EIGHT_BITS,
        PresentationLUTShape="IDENTITY",
        LossyImageCompression="01" if text(source, "LossyImageCompression") == "01" else "00",
        PixelData=[run_lengths(each.mask(source.Rows, source.Columns)) for _, each in frames],
    )


def _segment(study: StudyAssessment, segment: codes.Segment) -> bytes:
    model, version = study.model
    lightness, a, b = cv2.cvtColor(np.array([[segment.colour]], np.float32) / 255, cv2.COLOR_RGB2LAB)[0, 0]
    return encode(
        SegmentNumber=1,
        SegmentLabel=segment.label,
        SegmentedPropertyCategoryCodeSequence=[concept(segment.category)],
        SegmentedPropertyTypeCodeSequence=[concept(segment.type)],
        AnatomicRegionSequence=[concept(codes.EXAMINATIONS[study.pipeline].site)],
        RecommendedDisplayCIELabValue=[
            round(655.35 * lightness),
            round(257 * (a + 128)),
            round(257 * (b + 128)),
        ],
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=model,
        SegmentationAlgorithmIdentificationSequence=[
            encode(
                AlgorithmFamilyCodeSequence=[concept(codes.ARTIFICIAL_INTELLIGENCE)],
                AlgorithmName=model,
                AlgorithmVersion=version,
            )
        ],
    )


def _frame(still: Still, index: int) -> bytes:
    source = reference(
        still.header,
        still.frame_reference,
        SpatialLocationsPreserved="YES",
        PurposeOfReferenceCodeSequence=[concept(codes.SOURCE_FOR_PROCESSING)],
    )
    return encode(
        FrameContentSequence=[encode(DimensionIndexValues=[1, index], FrameLabel=f"Image {still.position}")],
        DerivationImageSequence=[
            encode(SourceImageSequence=[source], DerivationCodeSequence=[concept(codes.SEGMENTATION)])
        ],
    )


def run_lengths(mask: Mask) -> bytes:
    """An RLE Lossless frame (PS3.5 annex G) of 0 and 255, found from the mask's edges alone."""
    starts = np.empty(mask.shape, bool)
    np.not_equal(mask[:, 1:], mask[:, :-1], out=starts[:, 1:])
    starts[:, ::128] = True  # A run is at most that long, and ends with its row.
    first = np.flatnonzero(starts)
    runs = np.stack([1 - np.diff(first, append=mask.size), 255 * mask.ravel()[first]], axis=1)
    return struct.pack("<II56x", 1, 64) + runs.astype(np.uint8).tobytes()
