"""Studies to send, and ways to read what comes back."""

from functools import cache
from io import BytesIO

import numpy as np
from pydicom import dcmwrite
from pydicom.uid import ExplicitVRLittleEndian, MultiFrameTrueColorSecondaryCaptureImageStorage
from pynetdicom import build_context

from dicom_node.network.clients.association import CONNECTION_HANDLER, application_entity
from training.synthetic.generated import generate
from training.synthetic.wrapping import as_study


@cache
def picture(pipeline, positive, seed=2000):
    return next(generate(pipeline, [positive], seed))


def study(pipeline="uc", positives=(True, False), **attributes):
    pictures = (picture(pipeline, each, 2000 + n).pixels for n, each in enumerate(positives))
    images = as_study(pictures, pipeline, generated=True)
    for image in images:
        image.update(attributes)
    return images


def uncompressed(image, pixels):
    """Replace an image's pixels with one frame or, given four dimensions, several."""
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    del image.PixelData
    image.set_pixel_data(np.asarray(pixels), "RGB", 8, generate_instance_uid=False)
    if np.ndim(pixels) == 4:
        image.SOPClassUID = MultiFrameTrueColorSecondaryCaptureImageStorage
    return image


def encoded(image):
    content = BytesIO()
    dcmwrite(content, image, enforce_file_format=True)
    return content.getvalue()


def save(images, folder):
    folder.mkdir(parents=True, exist_ok=True)
    first = len(list(folder.iterdir()))
    paths = [folder / f"{first + n}.dcm" for n in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        path.write_bytes(encoded(image))
    return paths


def associate(port, images, calling="PACS", called="SCOPENODE", **options):
    contexts = [
        build_context(*kind) for kind in {(i.SOPClassUID, i.file_meta.TransferSyntaxUID) for i in images}
    ]
    entity = application_entity(calling)
    return entity.associate("127.0.0.1", port, contexts, called, evt_handlers=[CONNECTION_HANDLER], **options)


def send(port, images, **options):
    """Returns each image's status."""
    association = associate(port, images, **options)
    statuses = [association.send_c_store(image).Status for image in images]
    association.release()
    return statuses


def of_kind(results, modality):
    return [each for each in results if each.Modality == modality and each.get("Manufacturer") == "ScopeNode"]


def report_text(report):
    return "\n".join(element.value for element in report.iterall() if element.keyword == "TextValue")


def cited(dataset):
    return {element.value for element in dataset.iterall() if element.keyword == "ReferencedSOPInstanceUID"}
