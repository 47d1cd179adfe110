"""This call counts the signs that a model fails on a device."""

from fastapi import APIRouter
from pydantic import computed_field
from sqlalchemy import func, select

from dicom_node.console.api import Answer
from dicom_node.console.auth.access import Viewer
from dicom_node.ledger.tables import Conclusion

# A month is marked beyond these limits. They only prompt a look, and have no clinical basis.
MOST_NOT_ASSESSED = 0.2
FEWEST_IMAGES = 20
LEAST_AGREEMENT = 0.8
FEWEST_COMPARED = 10

router = APIRouter(tags=["Monitoring"])


class DeviceMonth(Answer):
    device: str
    pipeline: str
    month: str
    """The examinations were made in this month."""
    studies: int
    images: int
    not_assessed: int
    compared: int
    """Both the model and the reviewers answered the pipeline's first question for this many images."""
    agreed: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def often_not_assessed(self) -> bool:
        return self.images >= FEWEST_IMAGES and self.not_assessed > MOST_NOT_ASSESSED * self.images

    @computed_field  # type: ignore[prop-decorator]
    @property
    def often_corrected(self) -> bool:
        return self.compared >= FEWEST_COMPARED and self.agreed < LEAST_AGREEMENT * self.compared


@router.get("/devices")
def list_devices_by_month(visitor: Viewer) -> list[DeviceMonth]:
    """Count the images that were not assessed, and how often reviewers agreed with the model."""
    group = Conclusion.device, Conclusion.pipeline, Conclusion.month
    tallies = Conclusion.images, Conclusion.not_assessed, Conclusion.compared, Conclusion.agreed
    sums = select(
        *group, func.count().label("studies"), *(func.sum(each).label(each.key) for each in tallies)
    ).where(*visitor.limit(Conclusion.study_id))
    with visitor.ledger.read() as session:
        return list(map(DeviceMonth.model_validate, session.execute(sums.group_by(*group).order_by(*group))))
