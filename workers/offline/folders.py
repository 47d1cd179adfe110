"""This module sorts DICOM files into studies, by the rules that the node applies to what it receives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from pydicom.errors import InvalidDicomError

from dicom_node.imaging.comparison import same_picture
from dicom_node.imaging.headers import Header, HeaderError, reason_to_ignore, written_date
from dicom_node.imaging.identity import Conflict, Identity
from dicom_node.imaging.image_file import open_image
from dicom_node.imaging.routing import UNKNOWN, Route, ignoring_rule, route
from dicom_node.settings import Rule
from models.plugins import PipelineName


@dataclass
class StudyFiles:
    """This record collects the files of one study, and the route that they agree on."""

    first: Header
    day: date | None = None
    route: Route = UNKNOWN
    conflict: bool = False
    paths: list[Path] = field(default_factory=list)
    identities: set[Identity] = field(default_factory=set)
    instances: dict[str, list[tuple[Path, str]]] = field(default_factory=dict)
    """Each SOP Instance UID has the path and the pixels' hash of each different picture that bears it."""

    def add(self, path: Path, header: Header, image_route: Route) -> None:
        """Add a file unless it repeats one. A conflict of identity or of pixels holds the study."""
        known = self.instances.setdefault(header.sop_instance_uid, [])
        conflict = next(filter(None, map(header.identity.conflict_with, self.identities)), None)
        if not conflict and known:
            if any(pixels == header.pixel_sha256 or same_picture(path, other) for other, pixels in known):
                return
            conflict = Conflict.PIXELS
        if conflict:
            self.route = Route("hold", conflict.sentence)
            self.conflict = True
        known.append((path, header.pixel_sha256))
        self.identities.add(header.identity)
        self.paths.append(path)
        self.route = self.route.joined_by(image_route)


@dataclass
class Contents:
    """This record holds the studies among some files, and why each other file was skipped."""

    studies: dict[str, StudyFiles] = field(default_factory=dict)
    ignored: dict[Path, str] = field(default_factory=dict)
    unreadable: dict[Path, str] = field(default_factory=dict)


def sort_into_studies(
    paths: Sequence[Path], rules: Sequence[Rule], pipeline: PipelineName | None
) -> Contents:
    """Group files, and the files within folders, by study. A `pipeline` overrides the routing rules."""
    contents = Contents()
    for path in dict.fromkeys(_files(paths)):
        try:
            with open_image(path) as image:
                dataset = image.header
                reason = reason_to_ignore(dataset)
                if not reason and not pipeline:
                    reason = ignoring_rule(dataset, rules)
                if reason:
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
            study.day = study.day or written_date(dataset, "StudyDate")
            study.add(path, header, Route(pipeline, "by --as") if pipeline else route(dataset, rules))
    return contents


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            found = (each for each in sorted(path.rglob("*")) if each.is_file())
            yield from (each for each in found if not each.name.startswith(".") and each.name != "DICOMDIR")
        else:
            yield path
