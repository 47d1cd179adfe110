"""This module moves bundles between machines, as ZIP files of the card, the weights and the backbones."""

import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile

from models.backbone_files import verified_path
from models.card import CARD_FILE, PATIENTS_FILE, WEIGHTS_FILE, Bundle, BundleError

BACKBONE_FOLDER = "backbones"
MAX_UNPACKED_BYTES = 8 * 10**9


def pack(bundle: Bundle, archive: Path) -> None:
    """Write a bundle and its backbones to a ZIP file, which appears only once it is whole."""
    files = {name: bundle.folder / name for name in (CARD_FILE, WEIGHTS_FILE)}
    for backbone in bundle.card.backbones:
        files[f"{BACKBONE_FOLDER}/{backbone.path.name}"] = verified_path(backbone)
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
        with ZipFile(partial := Path(folder, "partial"), "w", strict_timestamps=False) as packed:
            for name, file in files.items():
                packed.write(file, name)
        partial.replace(archive)


@contextmanager
def unpacked(source: Path) -> Iterator[Bundle]:
    """Open a bundle from its folder, from a file in that folder, or from a ZIP file."""
    if source.is_dir() or source.name in (CARD_FILE, WEIGHTS_FILE):
        yield Bundle.open(source if source.is_dir() else source.parent)
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            with ZipFile(source) as archive:
                _unpack(source, archive, Path(folder))
        except (BadZipFile, EOFError, RuntimeError, zlib.error) as error:
            raise BundleError(f"{source} is no intact ZIP file ({error}). Copy it again.") from error
        yield Bundle.open(Path(folder))


def write_patients(folder: Path, names: Collection[str]) -> None:
    """List the names of a bundle's training patients in a file beside it."""
    if names:
        (folder / PATIENTS_FILE).write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")


def patients_of(bundle: Bundle) -> set[str]:
    """Return every patient of a bundle's training manifest.

    The test patients count too, because they chose what it serves and their scores are known.
    """
    file = bundle.folder / PATIENTS_FILE
    named = file.read_text(encoding="utf-8").splitlines() if file.is_file() else []
    return {*bundle.card.training_data.pseudonyms, *named}


def _unpack(source: Path, archive: ZipFile, folder: Path) -> None:
    """Unpack only the names that a bundle's files have, so that none lands outside the folder."""
    members = {PurePosixPath(member.filename): member for member in archive.infolist()}
    homes = [name.parent for name in members if name.name == CARD_FILE]
    if len(homes) != 1 or homes[0] / WEIGHTS_FILE not in members:
        raise BundleError(f"{source} must hold one {CARD_FILE} and its {WEIGHTS_FILE}. Export it again.")
    if sum(member.file_size for member in members.values()) > MAX_UNPACKED_BYTES:
        raise BundleError(
            f"{source} holds over {MAX_UNPACKED_BYTES // 10**9} GB. Unpack it, and name the folder."
        )
    wanted = [CARD_FILE, WEIGHTS_FILE, PATIENTS_FILE]
    wanted += [f"{BACKBONE_FOLDER}/{name.name}" for name in members if name.suffix == ".safetensors"]
    (folder / BACKBONE_FOLDER).mkdir()
    for name in wanted:
        if member := members.get(homes[0] / name):
            with archive.open(member) as packed, (folder / name).open("wb") as file:
                shutil.copyfileobj(packed, file)
