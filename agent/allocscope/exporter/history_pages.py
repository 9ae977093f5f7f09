"""What the agent serves under /history. Commands do the decoding, which spares the agent."""

from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

import msgspec

from allocscope.exporter.http import Response, text_response
from allocscope.history.reading import Reading
from allocscope.history.recorder import Recorder
from allocscope.history.stored_form import SegmentName
from allocscope.history.writer import as_segment


class HistoryPages(NamedTuple):
    recorder: Recorder
    # The readings of the last so many seconds, ending in a fresh one.
    recent: Callable[[float], list[Reading]]

    def present(self, seconds: str) -> Response:
        if not (seconds.isascii() and seconds.isdigit() and len(seconds) < 10):
            return text_response(HTTPStatus.BAD_REQUEST, "seconds must be a whole number.")
        return _binary(as_segment(self.recent(int(seconds))))

    def stored(self, name: str) -> Response:
        """The index, or one segment. This may wait for the disk."""
        if not name:
            index = msgspec.json.encode(self.recorder.index())
            return Response(HTTPStatus.OK, {"Content-Type": "application/json"}, index)
        if (segment := SegmentName.parse(name)) and (data := self.recorder.segment(segment)):
            return _binary(data)
        return text_response(HTTPStatus.NOT_FOUND, "No such segment; /history lists them.")


def _binary(data: bytes) -> Response:
    return Response(HTTPStatus.OK, {"Content-Type": "application/octet-stream"}, data)
