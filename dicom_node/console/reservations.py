"""This module reserves a frame for the reviewer who has it open, so that no other is offered it."""

import threading
import time

RESERVATION_SECONDS = 300


class Reservations:
    """Each reviewer has at most one frame reserved, by its study's number and its position."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Hold this from choosing a frame until reserving it."""
        self._reserved: dict[str, tuple[tuple[int, int], float]] = {}

    def reserve(self, reviewer: str, study_id: int, position: int) -> None:
        with self.lock:
            self._reserved[reviewer] = (study_id, position), time.monotonic() + RESERVATION_SECONDS

    def of_others(self, reviewer: str) -> list[tuple[int, int]]:
        """List the frames that other reviewers have opened lately."""
        with self.lock:
            return [
                frame
                for holder, (frame, until) in self._reserved.items()
                if holder != reviewer and until > time.monotonic()
            ]
