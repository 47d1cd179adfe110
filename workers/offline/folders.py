"""Sorts DICOM files into studies, by the rules that the node applies to what it receives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydicom.errors import InvalidDicomError

from dicom_node.imaging.headers import Header, HeaderError, reason_to_ignore
from dicom_node.imaging.image_file import open_image
from dicom_node.imaging.routing import UNKNOWN, Route, route
from dicom_node.settings import Rule
from models.card import PipelineName


@dataclass
class StudyFiles:
    first: Header
    route: Route = UNKNOWN
    conflict: bool = False
    paths: list[Path] = field(default_factory=list)
    pixels: dict[str, set[str]] = field(default_factory=dict)

    def add(self, path: Path, header: Header, image_route: Route) -> None:
        known = self.pixels.setdefault(header.sop_instance_uid, set())
        if conflict := header.conflict(self.first.patient_id, self.first.patient_name, known):
            self.route, self.conflict = Route("hold", conflict), True
        elif known:
            return
        known.add(header.pixel_sha256)
        self.paths.append(path)
        self.route = self.route.joined_by(image_route)


@dataclass
class Contents:
    studies: dict[str, StudyFiles] = field(default_factory=dict)
    ignored: dict[Path, str] = field(default_factory=dict)
    unreadable: dict[Path, str] = field(default_factory=dict)


def sort_into_studies(
    paths: Sequence[Path], rules: Sequence[Rule], pipeline: PipelineName | None
) -> Contents:
    contents = Contents()
    for path in dict.fromkeys(_files(paths)):
        try:
            with open_image(path) as image:
                dataset = image.header
                if reason := reason_to_ignore(dataset):
                    contents.ignored[path] = reason
                    continue
                header = Header.of(dataset, image.pixel_sha256())
        except InvalidDicomError:
            contents.unreadable[path] = "it is not a DICOM file. Export it as DICOM Part 10, or remove it"
        except HeaderError as error:
            contents.unreadable[path] = f"its {error}. Export it again"
        except Exception as error:  # pydicom has no one error for a malformed file.
            contents.unreadable[path] = f"it cannot be read ({type(error).__name__}). Export it again"
        else:
            study = contents.studies.setdefault(header.study_uid, StudyFiles(header))
            study.add(path, header, Route(pipeline, "by --as") if pipeline else route(dataset, rules))
    return contents


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            found = (each for each in sorted(path.rglob("*")) if each.is_file())
            yield from (each for each in found if not each.name.startswith(".") and each.name != "DICOMDIR")
        else:
            yield path
