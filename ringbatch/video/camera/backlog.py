"""Which of a camera's packets are decoded: only those that a frame needs, and none that have waited too long."""

import time
from typing import Any

from msgspec.structs import replace

from ringbatch.video.camera.reader import CameraReader, Stamped
from ringbatch.video.decoder import NO_KEY_FRAME, Coded, Decoder, Loss, Outcome

BEHIND = "it came faster than it could be decoded and taken, so frames were skipped"
DAMAGED = "a part of it was lost on the way"
# Seconds that a packet has waited. Past the first, it gives no frame. Past the second, decoding waits for a key frame.
_TOO_OLD, _HOPELESS = 0.5, 2.0
_MOST_PUT_OFF = 1024


class Backlog:
    def __init__(self) -> None:
        self._follows = True
        # From the last key frame on. They are decoded only if the next one is late, and a frame needs them after all.
        self._put_off: list[Coded] = []

    def decode(self, stamped: Stamped, token: Any, decoder: Decoder, reader: CameraReader) -> list[Outcome]:
        packets, loss = self.next_step(stamped, token, reader)
        outcomes = [outcome for packet in packets for outcome in decoder.decode(packet, stamped.packet.context)]
        if not self._follows or self._put_off:  # Nothing more comes that would bring out what the decoder holds.
            outcomes += decoder.drain()
        return [*outcomes, loss] if loss else outcomes

    def next_step(self, stamped: Stamped, token: Any, reader: CameraReader) -> tuple[list[Coded], Loss | None]:
        """What to decode, and the loss of this packet's frame, if that is given up."""
        packet, unit, age = stamped.packet, stamped.packet.unit, time.monotonic() - stamped.queued_at
        cause = DAMAGED if unit.data == b"" else BEHIND if age > _TOO_OLD else ""
        loss = Loss(token, cause) if cause and packet.shown else None
        self._follows = self._follows and unit.follows
        if not self._follows or (unit.key and not unit.refreshes):
            self._follows, self._put_off = self._follows and not self._put_off, []
        if not self._follows and not unit.key:
            return [], loss or (Loss(token, NO_KEY_FRAME) if packet.shown else None)
        if unit.disposable and (cause or not packet.shown):
            return [], loss
        # With no key frame to skip to, decoding without converting may catch up before the next one comes.
        if cause and (age > _HOPELESS or reader.has_key_waiting()):
            self._follows = False
            return [], loss
        view = reader.settings.view_of(packet.view)
        coded = Coded(token, packet.encoding, unit.data, unit.key, packet.shown and not cause, self._follows, view)
        self._follows = True
        if stamped.expects_keys and unit.key:
            self._put_off = [replace(coded, shown=False, follows=False)]
            return [coded] * coded.shown, loss
        if stamped.expects_keys and 0 < len(self._put_off) < _MOST_PUT_OFF:
            self._put_off.append(coded)
            return [], loss
        packets, self._put_off = [*self._put_off, coded], []
        return packets, loss
