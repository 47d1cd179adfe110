"""These calls list the rooms, and push what each one's screen is to show."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse

from dicom_node.console.api import Answer, Id, Time, pictures
from dicom_node.console.auth.access import Viewer, Visitor
from dicom_node.console.pictures import drawing
from dicom_node.console.room.screen import RoomScreen, overlay_path
from dicom_node.console.room.watcher import RoomWatcher, Stream
from dicom_node.isolation import in_subprocess
from dicom_node.ledger.studies import rooms
from dicom_node.ledger.studies.rooms import Room

router = APIRouter(tags=["Rooms"])


class RoomRow(Answer):
    key: str
    origin: str
    device: str
    last_study_at: Time


@router.get("/rooms")
def list_rooms(visitor: Viewer) -> list[RoomRow]:
    """List the devices that have sent live studies, each under its origin."""
    with visitor.ledger.read() as session:
        found = rooms.list_rooms(session, visitor.account.origins)
    return [RoomRow(key=room.key, last_study_at=at, **room._asdict()) for room, at in found.items()]


def find(key: str, visitor: Visitor) -> Room:
    """Return the visitor's room with this key."""
    for row in list_rooms(visitor):
        if row.key == key:
            return Room(row.origin, row.device)
    raise HTTPException(404, "There is no such room. A room is listed once its device has sent a study.")


async def _open_stream(key: str, visitor: Viewer) -> AsyncIterator[Stream]:
    room = await run_in_threadpool(find, key, visitor)
    with _watcher(visitor).stream(room) as stream:
        yield stream


@router.get("/rooms/{key}/events", response_class=EventSourceResponse)
async def follow_a_room(
    visitor: Viewer, stream: Annotated[Stream, Depends(_open_stream)]
) -> AsyncIterable[RoomScreen]:
    """Send a room's screen as server-sent events: at once, on each change, and every 2 seconds.

    The stream ends with the login, and when the account's role or origins change.
    """
    audited = None
    while snapshot := await stream.get():
        is_admitted = await run_in_threadpool(visitor.is_still_admitted)
        if not is_admitted:
            return
        if snapshot.study_uid and snapshot.study_uid != audited:
            await run_in_threadpool(visitor.saw, "study.viewed", [snapshot.study_uid])
            audited = snapshot.study_uid
        yield snapshot.screen


@router.get("/images/{image_id}/frames/{frame}/room/{digest}", **pictures.returns("image/png"))
def read_the_overlay_of_a_room(image_id: Id, frame: Id, digest: str, visitor: Viewer) -> Response:
    """Return the marks that a room's screen draws on a frame now, as a transparent PNG."""
    with pictures.source(image_id, visitor) as path:
        if not (finding := _watcher(visitor).finding(overlay_path(image_id, frame, digest))):
            raise HTTPException(404, "No room's screen shows this overlay now.")
        return Response(in_subprocess(drawing.marks, path, finding), media_type="image/png")


def _watcher(visitor: Visitor) -> RoomWatcher:
    watcher: RoomWatcher = visitor.request.app.state.room_watcher
    return watcher
