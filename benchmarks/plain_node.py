"""This program is the baseline: the node that an engineer would write in a day, around the same models.

`python -m benchmarks.plain_node` receives, and `celery -A benchmarks.plain_node worker` analyses. It keeps no
ledger or audit log, never calls fsync, and draws no overlays.
"""

import json
import os
import threading
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import highdicom as hd
import numpy as np
from celery import Celery, signals
from pydicom import dcmread
from pydicom.sr.codedict import codes as standard
from pydicom.sr.coding import Code
from pydicom.uid import ComprehensiveSRStorage, SegmentationStorage
from pynetdicom import ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, build_context, evt
from pynetdicom.status import Status

from dicom_node.network.clients.association import CONNECTION_HANDLER, application_entity
from dicom_node.results import codes, terms
from models.card import Bundle
from models.findings import Clinical, Finding, Picture

settings = SimpleNamespace(**json.loads(os.environ["PLAIN_NODE"]))
app = Celery(broker=settings.broker)
app.conf.update(
    task_acks_late=True, worker_concurrency=1, worker_prefetch_multiplier=1, task_ignore_result=True
)


def receive():
    timers = {}

    def store(event):
        folder = Path(settings.folder, event.dataset.StudyInstanceUID)
        folder.mkdir(exist_ok=True)
        (folder / event.request.AffectedSOPInstanceUID).write_bytes(event.encoded_dataset())
        if folder in timers:
            timers[folder].cancel()
        timers[folder] = threading.Timer(settings.quiet_period, analyse.delay, [str(folder)])
        timers[folder].start()
        return Status.SUCCESS

    entity = application_entity("SCOPENODE")
    for context in AllStoragePresentationContexts:
        entity.add_supported_context(context.abstract_syntax, ALL_TRANSFER_SYNTAXES)
    entity.start_server(
        ("127.0.0.1", settings.port), evt_handlers=[CONNECTION_HANDLER, (evt.EVT_C_STORE, store)]
    )


@cache
def model():
    from tests.support.plain import plain_pipeline

    return plain_pipeline(Bundle.open(Path(settings.bundle)))


@signals.worker_ready.connect
def load_model(**_):
    model()
    Path(settings.folder, f"ready-{os.getpid()}").touch()


@app.task(name="analyse")
def analyse(folder):
    images = sorted(map(dcmread, Path(folder).iterdir()), key=lambda image: image.InstanceNumber)
    outcomes = [model().assess_batch([Picture(image.pixel_array)])[0] for image in images]
    outcomes = model().reconsider(outcomes, lambda index: Picture(images[index].pixel_array), {})
    outcomes = model().summarise(outcomes, Clinical()).outcomes
    found = [pair for pair in zip(images, outcomes, strict=True) if isinstance(pair[1], Finding)]
    results = [segmentation(image, finding.region) for image, finding in found if finding.region]
    results.append(report(images, found))

    contexts = [build_context(each) for each in (SegmentationStorage, ComprehensiveSRStorage)]
    association = application_entity("SCOPENODE").associate(
        "127.0.0.1", settings.pacs_port, contexts, "PACS", evt_handlers=[CONNECTION_HANDLER]
    )
    for result in results:
        association.send_c_store(result)
    association.release()


def new_series():
    return {
        "series_instance_uid": hd.UID(),
        "sop_instance_uid": hd.UID(),
        "series_number": 9000,
        "instance_number": 1,
        "manufacturer": "Plain",
    }


def segmentation(image, region):
    segment = terms.SEGMENTS[region.kind]
    algorithm = hd.AlgorithmIdentificationSequence("model", codes.ARTIFICIAL_INTELLIGENCE, "1")
    return hd.seg.Segmentation(
        source_images=[image],
        pixel_array=region.mask(image.Rows, image.Columns),
        segmentation_type="BINARY",
        segment_descriptions=[
            hd.seg.SegmentDescription(
                1, segment.label, Code(*segment.category), Code(*segment.type), "AUTOMATIC", algorithm
            )
        ],
        manufacturer_model_name="Plain",
        software_versions="1",
        device_serial_number="1",
        **new_series(),
    )


def report(images, found):
    def group(image, name, shape, points, numbers):
        source = hd.sr.SourceImageForRegion.from_source_image(image)
        return hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
            hd.sr.TrackingIdentifier(identifier=name),
            hd.sr.ImageRegion(shape, np.multiply(points, (image.Columns, image.Rows)), source),
            measurements=[hd.sr.Measurement(code, value, standard.UCUM.NoUnits) for code, value in numbers],
        )

    groups = []
    for image, finding in found:
        left, top, right, bottom = finding.field_of_view
        corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
        numbers = [(codes.MEASURES[name], value) for name, value in finding.measurements.items()]
        groups.append(group(image, f"Image {image.InstanceNumber}", "POLYLINE", corners, numbers))
        for site in finding.sites:
            circle = [(site.x, site.y), (site.x, site.y + site.radius)]
            groups.append(
                group(image, f"Site {site.rank}", "CIRCLE", circle, [(codes.CERTAINTY, site.confidence)])
            )
    observer = hd.sr.ObserverContext(standard.DCM.Device, hd.sr.DeviceObserverIdentifyingAttributes(hd.UID()))
    content = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(observer_device_context=observer), codes.IMAGING_PROCEDURE, groups
    )
    return hd.sr.ComprehensiveSR(images, content[0], **new_series())


if __name__ == "__main__":
    receive()
