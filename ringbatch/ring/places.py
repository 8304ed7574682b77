"""The places that consumers have left in a "block" stream, so that a model loses nothing while it restarts."""

from collections import deque

from ringbatch.ring.groups import Group, alike
from ringbatch.ring.reader import Reader
from ringbatch.ring.settings import MAX_CONSUMERS, ReadOptions
from ringbatch.ring.window import Window


class Places:
    """An empty place is the reader that left it.

    While fewer than `wanted` consumers are attached it is *kept*: the stream waits for it, and the next consumer starts
    there. Otherwise it is only *remembered*, so that the same program is told what it has missed if it comes back.
    """

    def __init__(self, window: Window, wanted: int) -> None:
        self._window, self.wanted = window, wanted
        self.kept: list[Reader] = []
        self._remembered: deque[Reader] = deque(maxlen=MAX_CONSUMERS)
        self._missed = 0  # By empty places, and not yet handed on to a reader.

    @property
    def missed(self) -> int:
        for place in self.kept:
            self._pass_over_if_behind(place.group, self._window.tail)
        return self._missed

    def leave(self, reader: Reader, finished: bool, others: list[Reader], is_blocking: bool) -> None:
        """The reader was its group's last. A named group remembers its position by itself."""
        named, waited_for = reader.rule.options.group, [other for other in others if other.rule.is_waited_for]
        if is_blocking and reader.rule.is_waited_for:
            if len(waited_for) < self.wanted and (named or not finished):
                return self.kept.append(reader)
            is_needed = reader.who.is_model and sum(other.who.is_model for other in waited_for) < self.wanted
            if not named and (is_needed or not finished):
                self._remembered.append(reader)
        if not named:
            self._pass_over(reader.group, self._window.tail)

    def fill(self, options: ReadOptions, program: str, has_position: bool) -> Group | None:
        """The group that a new reader goes on from, if any. `has_position` is for a named group that comes back."""

        def is_same(place: Reader) -> bool:
            return place.who.program == program and alike(options, place.group)

        if has_position:
            places = [place for place in self.kept if place.rule.options.group == options.group]
        else:
            places = [place for place in self.kept if options.wants_every_frame and not place.rule.options.group]
        if places:
            self.kept.remove(place := min(places, key=lambda place: (not is_same(place), place.rule.floor())))
            from_now = options.start == "now" and not has_position
            self._pass_over_if_behind(place.group, self._window.head if from_now else self._window.tail)
            return None if from_now else place.group
        if options.start == "oldest" and (known := next(filter(is_same, reversed(self._remembered)), None)):
            self._remembered.remove(known)
            if known.rule.position <= self._window.tail:  # Else it begins with the oldest frame, as it has asked to.
                self._pass_over(known.group, self._window.tail)
                known.rule.forget_lapped()
                return known.group
        return None

    def hand_on_missed(self, reader: Reader) -> None:
        untold = reader.group.untold
        reader.missed, self._missed, reader.group.untold = reader.missed + untold, self._missed - untold, 0

    def review(self, readers: list[Reader]) -> None:
        if self.kept and sum(reader.rule.is_waited_for for reader in readers) >= self.wanted:
            self._remembered += [place for place in self.kept if not place.rule.options.group]
            self.kept = []

    def _pass_over_if_behind(self, group: Group, stop: int) -> None:
        if group.rule.position < stop:
            self._pass_over(group, stop)

    def _pass_over(self, group: Group, stop: int) -> None:
        missed = group.give_up(stop)
        counts = group.accounted + missed, group.untold + missed, self._missed + missed
        group.accounted, group.untold, self._missed = counts
