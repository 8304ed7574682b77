"""Who shares a batching rule. A consumer that names no group is a group of one."""

from collections.abc import Iterator
from dataclasses import replace

from ringbatch.errors import ConfigError, quoted
from ringbatch.ring.placement import Run
from ringbatch.ring.rules.clips import Clips
from ringbatch.ring.rules.in_order import InOrder
from ringbatch.ring.rules.latest import Latest
from ringbatch.ring.rules.matched_rows import MatchedRows
from ringbatch.ring.rules.one_per_source import OnePerSource
from ringbatch.ring.rules.rows import Rows
from ringbatch.ring.rules.rule import Rule
from ringbatch.ring.rules.sample import Glance, Peek, Sample
from ringbatch.ring.settings import MAX_CONSUMERS, ReadOptions
from ringbatch.ring.window import Excerpt, Window


def rule_for(window: Window, options: ReadOptions, start: int) -> Rule:
    kinds = (
        (options.visits == "sample", Sample),
        (options.visits == "glance", Glance),
        (options.visits, Peek),
        (options.tolerance is not None, MatchedRows),
        (options.sources, Rows),
        (options.one_per_source, OnePerSource),
        (options.step, Clips),
        (options.latest, Latest),
    )
    return next((kind for chosen, kind in kinds if chosen), InOrder)(window, options, start)


class Group:
    """Each batch goes to one member.

    No code counts a missed frame. The rule says how many frames it has passed, and those that were neither handed
    over nor reported yet are the missed ones. So none can be forgotten.
    """

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.last: Excerpt | None = None  # The last batch that the rule gave.
        self.members = 0
        self.untold = 0  # Missed frames that were counted while it had no members.
        self.accounted = 0
        self.returned: list[Excerpt] = []  # Batches to hand over again.
        self.ended_at = -1  # The last end that a member was told of.

    @property
    def redelivers(self) -> bool:
        """If its stream blocks."""
        return bool(self.rule.options.group) and self.rule.options.redeliver

    def shed_older(self, arrival: float) -> None:
        kept = [excerpt for excerpt in self.returned if excerpt.records[0].arrival >= arrival]
        lost = sum(excerpt.fresh for excerpt in self.returned) - sum(excerpt.fresh for excerpt in kept)
        self.accounted, self.returned = self.accounted - lost, kept

    def shed(self) -> None:
        self.accounted, self.returned = self.accounted - sum(excerpt.fresh for excerpt in self.returned), []

    def give_up(self, stop: int) -> int:
        """Passes over all that waits before `stop`, and returns how many frames are then missed and unreported."""
        self.shed()
        self.rule.give_up(stop)
        return self.rule.passed() - self.accounted


class Groups:
    """A named group keeps its place while it has no members, so that a restarted worker carries on from there."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._named: dict[str, Group] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._named

    def join(self, options: ReadOptions, kept: Group | None) -> Group:
        """`kept` has the empty place that it fills."""
        if kept and not kept.rule.options.group and alike(replace(options, group=None), kept):
            kept.rule.options = options
            self._name(kept)
        group = self._named.get(options.group or "") or kept
        if group and alike(options, group):
            if not group.members and group is not kept:
                group.rule.forget_lapped()
        elif group and group.members:
            raise ConfigError(
                f"the members of group {quoted(options.group)} must batch alike, but it has {group.rule.options}."
            )
        else:
            group = self._new(options, group)
        group.members += 1
        return group

    def drop_name(self, group: Group) -> None:
        """Any consumer can then take its place."""
        self._named.pop(group.rule.options.group or "", None)
        group.rule.options = replace(group.rule.options, group=None)

    def pinned_while_empty(self) -> Iterator[Run]:
        """An empty group holds nobody up, so once other consumers have moved on, it can't keep frames either."""
        for group in self._named.values():
            if group.returned and not group.members:
                if group.rule.position < self._window.tail:
                    group.shed()
                yield from (run for excerpt in group.returned for run in excerpt.runs)

    def _new(self, options: ReadOptions, old: Group | None) -> Group:
        window = self._window
        start = (
            options.start if isinstance(options.start, int) else window.head if options.start == "now" else window.tail
        )
        group = Group(rule_for(window, options, min(old.rule.position, old.rule.floor()) if old else start))
        if old:
            group.accounted, group.untold = -old.give_up(group.rule.start), old.untold
        self._name(group)
        return group

    def _name(self, group: Group) -> None:
        if name := group.rule.options.group:
            self._named.pop(name, None)
            if len(self._named) >= MAX_CONSUMERS:
                del self._named[next(name for name, other in self._named.items() if not other.members)]
            self._named[name] = group


def alike(options: ReadOptions, group: Group) -> bool:
    own = group.rule.options
    redeliver = own.redeliver if own.group else options.redeliver
    return replace(own, start=options.start, copy=options.copy, redeliver=redeliver) == options
