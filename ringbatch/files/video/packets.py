"""A video's packets as they are, for a daemon to decode."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from ringbatch.errors import ResourceError
from ringbatch.files.picture import Picture
from ringbatch.files.source import OnError, Reading, unreadable
from ringbatch.files.video.containers import flaw
from ringbatch.frames.chunk import Label
from ringbatch.frames.packet import Packet
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import recipe_of
from ringbatch.transform.view import META_KEY, WHOLE, as_meta
from ringbatch.video import decoder
from ringbatch.video.camera.demuxer import Demuxer, on_one_timeline
from ringbatch.video.camera.opening import open_camera
from ringbatch.video.camera.settings import CameraSettings

SENT_AS_THEY_ARE = "h264", "h265", "jpeg"


class Decoded(NamedTuple):
    """A frame that can't travel as a packet. Its `meta` has the shape of its pixels, as a packet's would."""

    array: Any
    meta: dict[str, Any] | None


def decoded_for_daemon(decoded: decoder.Picture, picture: Picture) -> Decoded:
    view = decoded.image.view
    array = picture.fit_video(replace(decoded, image=decoded.image.with_view(WHOLE)))
    return Decoded(array, None if view == WHOLE else {META_KEY: view})


def wants_packets(spec: Spec) -> bool:
    """Any other stream needs its frames fitted by their sender."""
    recipe = recipe_of(spec)
    return bool(recipe and recipe.resize != "none" and len(spec.fields) == 1)


def packets_of(path: Path, on_error: OnError) -> Iterator[Reading] | None:
    """None for a file that must be decoded here, because of its codec, its rotation, or a flaw that needs a report.

    A reading's own stamp says when to send it. That of its frame is in the packet.
    """
    try:
        demuxer = Demuxer(settings := CameraSettings(str(path)), open_camera(settings))
    except ResourceError:
        return None
    if demuxer.encoding not in SENT_AS_THEY_ARE or flaw(path, demuxer.format):
        demuxer.close()
        return None
    return _readings(demuxer, path.name, on_error)


def _readings(demuxer: Demuxer, name: str, on_error: OnError) -> Iterator[Reading]:
    count, whole = 0, False
    with contextlib.closing(demuxer):
        try:
            for packet, stamp, latest in on_one_timeline(demuxer.packets()):
                if whole and not packet.unit.follows:
                    on_error(unreadable(name, f"it is damaged after {count} frames. It goes on at the next key frame"))
                if whole := packet.unit.key or (whole and packet.unit.follows):
                    label, count = Label("", None, stamp, as_meta(packet.view)), count + packet.shown
                    yield Reading(
                        Packet(packet.encoding, packet.unit.data, label, packet.unit.key, packet.shown), latest
                    )
        except ResourceError as error:
            on_error(unreadable(name, f"it is damaged after {count} frames ({error})"))
    if not count:
        on_error(unreadable(name, "it has no whole frame"))
