"""A SEG for one still, in the form that OHIF draws correctly at any image size."""

import highdicom as hd
import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, RLELossless, SecondaryCaptureImageStorage

from dicom_node.imaging.header import text
from dicom_node.results import codes
from dicom_node.results.assessment import Still
from dicom_node.results.content import dataset
from dicom_node.results.filing import Filing, identity
from models.findings import Region

SERIES_NUMBER = 9100


def segmentation(filing: Filing, still: Still, region: Region) -> Dataset:
    """Each has a series of its own, since OHIF shows one SEG per series."""
    segment, (model, version) = codes.SEGMENTS[region.kind], filing.study.model
    description = hd.seg.SegmentDescription(
        segment_number=1,
        segment_label=segment.label,
        segmented_property_category=segment.category,
        segmented_property_type=segment.type,
        algorithm_type="AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            model, codes.ARTIFICIAL_INTELLIGENCE, version
        ),
        anatomic_regions=[codes.EXAMINATIONS[filing.study.pipeline].site],
        display_color=hd.color.CIELabColor.from_rgb(*segment.colour),
    )
    series = f"{'outline' if segment.is_lesion else 'evidence'}, image {still.position},"
    seg = hd.seg.Segmentation(
        source_images=[_stand_in(still.header)],
        pixel_array=region.mask(still.header.Rows, still.header.Columns).view(np.uint8),
        # OHIF garbles BINARY unless the pixel count divides by 8.
        segmentation_type="FRACTIONAL",
        fractional_type="OCCUPANCY",
        segment_descriptions=[description],
        transfer_syntax_uid=RLELossless,
        omit_empty_frames=False,
        content_label=region.kind.upper(),
        **filing.arguments(series, SERIES_NUMBER + still.position),
    )
    # Without these two OHIF does not load the mask. A pixel spacing would invent millimetres.
    shared = seg.SharedFunctionalGroupsSequence[0]
    shared.PlaneOrientationSequence = [dataset(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])]
    shared.PixelMeasuresSequence = [dataset(SliceThickness=1)]
    for element in seg.iterall():
        if element.keyword == "ReferencedSOPClassUID":
            element.value = still.header.SOPClassUID
    if still.frame_reference:
        [source] = seg.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0].SourceImageSequence
        source.ReferencedFrameNumber = still.frame_reference
    return filing.file(seg)


def _stand_in(header: Dataset) -> Dataset:
    """The source as one frame with a blank patient, since highdicom rejects headers that devices write."""
    source = identity(Dataset())
    for keyword in "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "Rows", "Columns":
        source.add(header[keyword])
    source.SOPClassUID = SecondaryCaptureImageStorage
    source.LossyImageCompression = "01" if text(header, "LossyImageCompression") == "01" else "00"
    source.file_meta = FileMetaDataset()
    source.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return source
