"""This module wraps pictures as the DICOM study that a scope would have made of them."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from io import BytesIO

from PIL import Image
from pydicom import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import JPEGBaseline8Bit, VLEndoscopicImageStorage, VLPhotographicImageStorage, generate_uid

from dicom_node.imaging.headers import dataset
from dicom_node.results.codes import EXAMINATIONS
from models.findings import Pixels
from models.plugins import PipelineName

DEVICES = {
    "uc": ("Colonoscopy", "ES", VLEndoscopicImageStorage),
    "colposcopy": ("Colposcopy", "XC", VLPhotographicImageStorage),
}


def as_study(pictures: Iterable[Pixels], pipeline: PipelineName, generated: bool = False) -> list[Dataset]:
    """Return one series of JPEG stills, of a placeholder patient."""
    description, modality, sop_class = DEVICES[pipeline]
    study_uid = generate_uid(None)
    series_uid = generate_uid(None)
    start = datetime.now().astimezone()
    images = []
    for number, pixels in enumerate(pictures, 1):
        jpeg = BytesIO()
        Image.fromarray(pixels).save(jpeg, "JPEG", quality=95, subsampling="4:2:2")
        image = dataset(
            SOPClassUID=sop_class,
            SOPInstanceUID=generate_uid(None),
            PatientName=f"DEMO^{description.upper()}",
            PatientID=f"DEMO-{pipeline.upper()}",
            PatientBirthDate="",
            PatientSex="",
            StudyInstanceUID=study_uid,
            StudyDate=f"{start:%Y%m%d}",
            StudyTime=f"{start:%H%M%S}",
            StudyID="1",
            StudyDescription=description,
            AccessionNumber=f"DEMO{study_uid[-8:]}",
            ReferringPhysicianName="",
            SeriesInstanceUID=series_uid,
            SeriesNumber=1,
            Modality=modality,
            Manufacturer="",
            BodyPartExamined=EXAMINATIONS[pipeline].body_part,
            InstanceNumber=number,
            AcquisitionDateTime=f"{start + timedelta(seconds=number):%Y%m%d%H%M%S}",
            AcquisitionContextSequence=[],
            ImageType=["ORIGINAL", "PRIMARY"],
            PatientOrientation="",
            LossyImageCompression="01",
            Rows=pixels.shape[0],
            Columns=pixels.shape[1],
            SamplesPerPixel=3,
            PhotometricInterpretation="YBR_FULL_422",
            PlanarConfiguration=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
        )
        if generated:
            image.SyntheticData = "YES"
        image.add_new("PixelData", "OB", encapsulate([jpeg.getvalue()]))
        image["PixelData"].is_undefined_length = True
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = JPEGBaseline8Bit
        images.append(image)
    return images
