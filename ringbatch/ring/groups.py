"""Who shares a batching rule. A consumer that names no group is a group of one."""

from collections import deque
from dataclasses import replace

from ringbatch.errors import ConfigError, quoted
from ringbatch.ring.rules.clips import Clips
from ringbatch.ring.rules.in_order import InOrder
from ringbatch.ring.rules.latest import Latest
from ringbatch.ring.rules.rows import Rows
from ringbatch.ring.rules.rule import Rule
from ringbatch.ring.rules.sample import Peek, Sample
from ringbatch.ring.settings import MAX_CONSUMERS, ReadOptions
from ringbatch.ring.window import Excerpt, Window


def rule_for(window: Window, options: ReadOptions) -> Rule:
    if options.visits:
        return (Sample if options.visits == "sample" else Peek)(window, options)
    kinds = ((options.sources, Rows), (options.step, Clips), (options.latest, Latest))
    return next((kind for chosen, kind in kinds if chosen), InOrder)(window, options)


class Group:
    """Each batch goes to one member. With `redelivers`, it stays pinned until that member acknowledges it."""

    def __init__(self, rule: Rule, redelivers: bool) -> None:
        self.rule = rule
        self.redelivers = redelivers
        self.members = 0
        self.working: dict[object, Excerpt] = {}
        self.returned: deque[Excerpt] = deque()

    def lend(self, member: object, excerpt: Excerpt) -> None:
        if self.redelivers:
            self.working[member] = excerpt
            self.rule.window.placement.pin(excerpt.runs, +1)

    def acknowledge(self, member: object) -> None:
        if excerpt := self.working.pop(member, None):
            self.rule.window.placement.pin(excerpt.runs, -1)

    def take_back(self, member: object) -> None:
        if excerpt := self.working.pop(member, None):
            self.returned.append(excerpt)

    def take_returned(self) -> Excerpt:
        excerpt = self.returned.popleft()
        self.rule.window.placement.pin(excerpt.runs, -1)
        return excerpt

    def shed(self) -> None:
        while self.returned:
            self.rule.missed += self.take_returned().frames


class Groups:
    """A named group keeps its place while it has no members, so that a restarted worker carries on from there."""

    def __init__(self, window: Window, blocking: bool) -> None:
        self._window = window
        self._blocking = blocking
        self._named: dict[str, Group] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._named

    def join(self, options: ReadOptions) -> Group:
        name = options.group
        group = self._named.get(name) if name else None
        if group and group.members and not _alike(options, group):
            raise ConfigError(f"the members of group {quoted(name)} must batch alike, but it has {group.rule.options}.")
        if not group or not group.members:
            group = self._revived(group, options)
        group.members += 1
        return group

    def leave(self, group: Group) -> None:
        group.members -= 1
        if not group.members:
            group.rule.close()

    def shed_lapped(self) -> None:
        """An empty group holds nobody up, so once other consumers have moved on, it can't keep frames either."""
        for group in self._named.values():
            if not group.members and group.rule.position < self._window.tail:
                group.shed()

    def _revived(self, old: Group | None, options: ReadOptions) -> Group:
        redelivers = self._blocking and bool(options.group) and options.redeliver
        group = Group(rule_for(self._window, replace(options, start="now") if old else options), redelivers)
        if old:
            if not _alike(options, old):
                old.shed()
            group.rule.position, group.rule.missed = old.rule.position, old.rule.missed
            group.returned = old.returned
        if options.group:
            self._named.pop(options.group, None)
            if len(self._named) >= MAX_CONSUMERS:
                self._named.pop(next(name for name, other in self._named.items() if not other.members)).shed()
            self._named[options.group] = group
        return group


def _alike(options: ReadOptions, group: Group) -> bool:
    return replace(group.rule.options, start=options.start, copy=options.copy) == options
