"""This module sends the studies of the two sites, and notes what becomes of each."""

import random
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy

from sqlalchemy import select

from benchmarks.campaign.hospital import SITES, damage
from dicom_node.ledger.studies import actions, retraction
from dicom_node.ledger.tables import Image
from tests.support.faulty_worker.sitecustomize import CRASH_MARK
from tests.support.stepped import changed, moved
from tests.support.studies import associate, study

FATES = {
    "plain": 56,
    "late image": 8,
    "sent twice": 8,
    "name corrected": 6,
    "patient corrected": 6,
    "image damaged": 6,
    "images moved": 3,
    "two patients": 3,
    "unknown kind": 3,
    "crashes the decoder": 0.5,
}
HELD = {"images moved", "two patients", "unknown kind"}
"""Only these need a person in the end."""


class Traffic:
    """The traffic is sent as a PACS would send it: again and again, until each image is acknowledged."""

    def __init__(self, hospital, count, seed):
        dice = random.Random(seed)
        self.hospital = hospital
        self.released = threading.Semaphore(0)
        self.plan = [
            (fate, dice.choice(SITES), dice.randint(2, 4), dice.random())
            for fate in dice.choices(list(FATES), FATES.values(), k=count)
        ]
        self.claims = defaultdict(set)
        """By study and image: each site, Patient ID and name that it was sent with."""
        self.acknowledged = {}
        """By study and image: the last of those that the node acknowledged."""
        self.may_be_held = set()
        self.is_stopped = False

    def stop(self):
        """Let the senders give up, or a campaign that has failed would wait for them for ever."""
        self.is_stopped = True
        self.released.release(len(self.plan))

    def send_studies(self, numbers):
        with ThreadPoolExecutor(4) as senders:
            list(senders.map(self.send_study, numbers))

    def send_study(self, number):
        self.released.acquire()
        if self.is_stopped:
            return
        fate, site, size, luck = self.plan[number]
        pipeline = "uc" if luck < 0.85 else "colposcopy"
        # The two sites use the same IDs for different people.
        images = study(
            pipeline,
            [n == 0 for n in range(size)],
            PatientID=f"P-{number // 2}",
            PatientName=f"{site}^{number}",
        )
        uid = images[0].StudyInstanceUID
        if fate in HELD:
            self.may_be_held.add(uid)
        if fate == "two patients":
            images[-1].PatientID = "P-another"
        elif fate == "unknown kind":
            images = changed(images, BodyPartExamined="", StudyDescription="")
        elif fate == "crashes the decoder":
            images[-1].ImageComments = CRASH_MARK.decode()
        self.send(site, images[:-1] if fate == "late image" else images)

        if fate == "image damaged":
            path = self.hospital.ask(select(Image.path).filter_by(sop_instance_uid=images[0].SOPInstanceUID))
            damage(self.hospital.spool.root / path, luck)
        again = {
            "late image": deepcopy(images),
            "sent twice": deepcopy(images),
            "image damaged": deepcopy(images),
            "name corrected": changed(images, PatientName=f"CORRECTED^{number}"),
            "patient corrected": changed(images, PatientID=f"P-right-{number}"),
            "images moved": moved(images, PatientID=f"P-right-{number}"),
        }
        if fate in again:
            time.sleep(3 * luck)
            self.send(site, again[fate])
        if fate == "patient corrected":
            self.hospital.act(uid, retraction.retract, spool=self.hospital.spool, reason="Wrong patient")
            self.hospital.act(uid, actions.route, pipeline=pipeline, keep="corrected")

    def send(self, site, images):
        for image in images:
            self.claims[image.StudyInstanceUID, image.SOPInstanceUID].add(claim_of(site, image))
        while images and not self.is_stopped:
            association = associate(random.choice(self.hospital.ports), images, calling=site)
            with suppress(RuntimeError):  # The association broke.
                while images and association.send_c_store(images[0]).get("Status") == 0:
                    image, *images = images
                    self.acknowledged[image.StudyInstanceUID, image.SOPInstanceUID] = claim_of(site, image)
            association.release()
            time.sleep(0.3 if images else 0)


def claim_of(site, dataset):
    return site, dataset.PatientID, str(dataset.PatientName)
