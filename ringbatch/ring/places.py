"""The places that consumers have left in a "block" stream, so that a model loses nothing while it restarts."""

from collections import deque

from ringbatch.ring.groups import Group, alike
from ringbatch.ring.reader import Reader, Who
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
        reader.may_return = is_blocking and reader.rule.is_waited_for and bool(named or not finished)
        if reader.may_return and len(waited_for) < self.wanted:
            return self.kept.append(reader)
        is_needed = reader.who.is_model and sum(other.who.is_model for other in waited_for) < self.wanted
        if reader.may_return or (reader.rule.is_waited_for and is_needed):
            self._remembered.append(reader)
        if not named:
            self._pass_over(reader.group, self._window.tail)

    def keep_again(self, readers: list[Reader]) -> None:
        """Too few may be left now. A remembered place is kept if the ring still has all of its frames."""
        for place in reversed(self._remembered.copy()):
            is_short = sum(reader.rule.is_waited_for for reader in readers) + len(self.kept) < self.wanted
            if readers and is_short and place.may_return and self._is_whole(place):
                place.rule.forget_lapped()
                self._remembered.remove(place)
                self.kept.append(place)

    def fill(self, options: ReadOptions, who: Who, has_position: bool) -> Group | None:
        """The group that a new reader goes on from, if any. `has_position` is for a named group that comes back."""

        def differences(place: Reader) -> tuple[bool, bool]:
            is_same = place.who.program == who.program and alike(options, place.group)
            return not is_same, place.who.arguments != who.arguments

        def suits(place: Reader) -> bool:
            if has_position or place.rule.options.group:
                return place.rule.options.group == options.group
            return options.wants_every_frame and (who.is_model or place.who.program == who.program)

        if places := list(filter(suits, self.kept)):
            self.kept.remove(place := min(places, key=lambda place: (differences(place), place.rule.floor())))
            self._pass_over_if_behind(place.group, self._window.tail)
            return place.group
        known = [place for place in self._remembered if suits(place) and (has_position or not differences(place)[0])]
        if known:
            self._remembered.remove(place := min(reversed(known), key=differences))
            # Any other reader begins where it has asked to, and has missed nothing.
            if not has_position and options.start == "oldest" and place.rule.position <= self._window.tail:
                self._pass_over(place.group, self._window.tail)
                place.rule.forget_lapped()
                return place.group
        return None

    def count_unless_kept(self, group: Group) -> None:
        """For a group that nobody will ask for by name."""
        if all(place.group is not group for place in self.kept):
            self._pass_over(group, self._window.tail)

    def hand_on_missed(self, reader: Reader) -> None:
        untold = reader.group.untold
        reader.missed, self._missed, reader.group.untold = reader.missed + untold, self._missed - untold, 0

    def review(self, readers: list[Reader]) -> None:
        if self.kept and sum(reader.rule.is_waited_for for reader in readers) >= self.wanted:
            self._remembered += self.kept
            self.kept = []

    def _is_whole(self, place: Reader) -> bool:
        return place.rule.position >= self._window.tail and not place.group.untold

    def _pass_over_if_behind(self, group: Group, stop: int) -> None:
        if group.rule.position < stop:
            self._pass_over(group, stop)

    def _pass_over(self, group: Group, stop: int) -> None:
        missed = group.give_up(stop)
        counts = group.accounted + missed, group.untold + missed, self._missed + missed
        group.accounted, group.untold, self._missed = counts
