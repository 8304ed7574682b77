"""A daemon's streams and endpoints, and how they change from one config to the next."""

import contextlib
import functools
import logging
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from ringbatch.daemon.config import Config
from ringbatch.daemon.derivation import Derivation
from ringbatch.daemon.old_rings import OldRings
from ringbatch.daemon.report import describe
from ringbatch.daemon.served_stream import ServedStream
from ringbatch.errors import Error, ResourceError, needing_descriptors
from ringbatch.ingest.cameras.camera import Camera, check_can_open
from ringbatch.ingest.decoding.processes import DecoderProcesses
from ringbatch.ingest.decoding.pushed import PushedPackets
from ringbatch.ingest.inputs import Input
from ringbatch.ingest.loop import Loop
from ringbatch.ingest.pull import Pull
from ringbatch.ingest.queue import IngestQueue, find
from ringbatch.ingest.refusals import Refusals
from ringbatch.ingest.router import Router
from ringbatch.ingest.subscriber import Subscriber
from ringbatch.ingest.zmq_auth import ZmqAuth
from ringbatch.transform.workers import worker_pool

log = logging.getLogger("ringbatch")


class Endpoint(Protocol):
    endpoint: str
    auth: ZmqAuth

    def serve(self, queues: Mapping[str, IngestQueue]) -> None: ...

    def close(self) -> None: ...


class _Wanted(NamedTuple):
    """An endpoint, as a config describes it. One that is in the next config too stays open."""

    kind: str  # "listen", "pull" or "inputs".
    address: str
    settings: Input | None
    key: object
    number: int  # Among those that are otherwise the same, such as several with the port "*".


class Registry:
    def __init__(self, loop: Loop, refusals: Refusals) -> None:
        self._loop, self._refusals = loop, refusals
        self._pool = worker_pool()
        self._decoders = DecoderProcesses(loop, refusals)
        self._config: Config | None = None
        self.streams: dict[str, ServedStream] = {}
        self._retired = weakref.WeakSet[ServedStream]()
        self._old_rings = OldRings(loop)
        self._derivations: dict[str, Derivation] = {}
        self._endpoints: dict[_Wanted, Endpoint] = {}
        self._cameras: dict[str, Camera] = {}

    def prepare(self, config: Config) -> dict[str, ServedStream]:
        """The streams of a config. This makes the rings that are new, which takes long, so it is not for the loop."""
        for name, camera in config.cameras.items():
            check_can_open(name, camera)
        streams: dict[str, ServedStream] = {}
        try:
            for name, settings in config.streams.items():
                old = self.streams.get(name)
                keeps = old and old.settings == settings
                streams[name] = old if old and keeps else ServedStream(name, settings, self._loop, self._pool)
        except BaseException:
            self._discard(streams)
            raise
        return streams

    def apply(self, config: Config, streams: dict[str, ServedStream]) -> dict[str, list[str]]:
        """Changes all or, if it raises, nothing. Returns what was added, changed and removed, and any frames lost."""
        before, old_streams = dict(self._endpoints), self.streams
        try:
            self._open_endpoints(config, streams)
        except BaseException:
            self._discard(streams)
            raise
        self._config, self.streams = config, streams
        for name, served in streams.items():
            served.queue.decoders = served.queue.decoders or PushedPackets(served.queue, self._decoders)
            if old_streams.get(name, served) is not served:
                served.follow(old_streams[name])
        self._change_derivations(old_streams)
        cameras = self._change_cameras(config)
        gone = [served for name, served in old_streams.items() if served is not streams.get(name)]
        self._retired.update(gone)
        for served in self._retired:
            served.has_successor = served.name in streams
        for served in gone:
            served.retire(streams.get(served.name), self._old_rings.add)
        for wanted, names in _endpoints_of(config):
            self._endpoints[wanted].auth.change_access(config.access)
            self._endpoints[wanted].serve({name: streams[name].queue for name in names})
            if wanted not in before or any(streams[name] is not old_streams.get(name) for name in names):
                _warn_if_shared(config, wanted, names)
        lost = [f"{served.lost} unread frames of stream {served.name}" for served in gone if served.lost]
        return {
            "added": [f"stream {name}" for name in streams if name not in old_streams]
            + _names(self._endpoints, before)
            + cameras["added"],
            "changed": [f"stream {served.name}" for served in gone if served.name in streams] + cameras["changed"],
            "removed": [f"stream {name}" for name in old_streams if name not in streams]
            + _names(before, self._endpoints)
            + cameras["removed"],
        } | ({"lost": lost} if lost else {})

    def ring_for(self, name: str, identity: str | None) -> ServedStream:
        """The next ring of the consumer with that identity. If it is several reloads behind, that is a retired one."""
        waiting = (served for served in self._retired if served.name == name and served.arrival_of(identity))
        return next(waiting, None) or find(self.streams, name)

    def describe(self) -> dict[str, Any]:
        return {
            **self.addresses(),
            "streams": {name: describe(served) for name, served in self.streams.items()},
            "cameras": {name: camera.describe() for name, camera in self._cameras.items()},
        }

    def addresses(self) -> dict[str, list[str]]:
        addresses: dict[str, list[str]] = {"listen": [], "pull": [], "inputs": []}
        for wanted, endpoint in self._endpoints.items():
            addresses[wanted.kind].append(endpoint.endpoint)
        return addresses

    def close(self) -> None:
        while self._endpoints:
            self._endpoints.popitem()[1].close()
        self._decoders.close()
        self._pool.shutdown()
        for served in self.streams.values():
            served.queue.close()
        self.streams, self._derivations, self._cameras = {}, {}, {}

    def _change_cameras(self, config: Config) -> dict[str, list[str]]:
        """One that has the same settings and the same rings is left as it is."""
        old, cameras = self._cameras, dict[str, Camera]()
        for name, settings in config.cameras.items():
            queues = [self.streams[stream].queue for stream in settings.streams]
            same = name in old and old[name].settings == settings and old[name].queues == queues
            cameras[name] = old[name] if same else Camera(name, settings, queues, self._decoders)
        for name, camera in old.items():
            if camera is not cameras.get(name):
                camera.close()
        self._cameras = cameras
        return {
            "added": [f"camera {name}" for name in cameras if name not in old],
            "changed": [f"camera {name}" for name in cameras if old.get(name, cameras[name]) is not cameras[name]],
            "removed": [f"camera {name}" for name in old if name not in cameras],
        }

    def _change_derivations(self, old_streams: dict[str, ServedStream]) -> None:
        """One whose parent is replaced reads the old ring to its end first."""
        before, self._derivations = self._derivations, {}
        for name, child in self.streams.items():
            if child.settings.parent:
                parent, old = self.streams[child.settings.parent], before.get(name)
                if old and old.child is child:
                    self._derivations[name] = before.pop(name)
                elif old and _has_the_same_frames(old.parent, parent):
                    self._derive(name, before.pop(name))
                else:
                    self._derive(name, "now" if parent is old_streams.get(parent.name) else "oldest")
        for old in before.values():
            old.give_up_unread()

    def _derive(self, name: str, start: str | Derivation, identity: str | None = None) -> None:
        child = self.streams[name]
        parent = self.ring_for(child.settings.parent or "", identity) if isinstance(start, str) else start.parent
        drained = functools.partial(self._derive, name, "oldest")
        self._derivations[name] = Derivation(parent, child, start, drained, identity)

    def _open_endpoints(self, config: Config, streams: dict[str, ServedStream]) -> None:
        """An address that changes hands must be closed before it can be opened. That comes last, and can be undone."""
        wanted, old = dict(_endpoints_of(config)), self._endpoints
        leaving = [key for key in old if key not in wanted]
        in_the_way = {old[key].endpoint: key for key in leaving}
        opened: dict[_Wanted, Endpoint] = {}
        closed = []
        try:
            for key in sorted(wanted.keys() - old.keys(), key=lambda key: (key.address in in_the_way, key.number)):
                if other := in_the_way.pop(key.address, None):
                    old.pop(other).close()
                    closed.append(other)
                opened[key] = self._open(key, config, {name: streams[name].queue for name in wanted[key]})
        except BaseException:
            for endpoint in opened.values():
                endpoint.close()
            for key, names in _endpoints_of(self._config) if self._config else ():
                with self._noting_errors():
                    if self._config and key in closed:
                        old[key] = self._open(key, self._config, {name: self.streams[name].queue for name in names})
            raise
        for key in leaving:
            if key in old:
                old[key].close()
        self._endpoints = {key: opened.get(key) or old[key] for key in wanted}

    def _open(self, wanted: _Wanted, config: Config, queues: dict[str, IngestQueue]) -> Endpoint:
        with needing_descriptors():
            auth = ZmqAuth(self._loop, config.access, self._refusals)
            try:
                if wanted.settings:
                    return Subscriber(auth, wanted.settings, queues)
                return (Router if wanted.kind == "listen" else Pull)(auth, wanted.address, queues)
            except BaseException:
                auth.close()
                raise

    def _discard(self, streams: dict[str, ServedStream]) -> None:
        for name, served in streams.items():
            if served is not self.streams.get(name):
                served.queue.close()
                self._loop.post(functools.partial(self._old_rings.add, served.stream.store))

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._refusals.add(ResourceError(f"an endpoint is lost after a reload that failed: {error}"))


def _endpoints_of(config: Config) -> Iterator[tuple[_Wanted, list[str]]]:
    """Each endpoint, and the streams that it takes frames for."""
    key, everything, seen = config.access.key, list(config.streams), Counter[Any]()
    described: list[tuple[Any, ...]] = [("listen", address, None, key, everything) for address in config.listen]
    described += [("pull", address, None, key, names) for address, names in config.pull]
    for given in config.inputs:
        described.append(("inputs", given.endpoint, given, given.binds and key, list(given.streams) or everything))
    for *identity, names in described:
        seen[tuple(identity)] += 1
        yield _Wanted(*identity, seen[tuple(identity)]), names  # type: ignore[call-arg]


def _has_the_same_frames(old: ServedStream, new: ServedStream) -> bool:
    return old.name == new.name and old.settings.spec.fields == new.settings.spec.fields


def _names(endpoints: dict[_Wanted, Endpoint], others: dict[_Wanted, Endpoint]) -> list[str]:
    return [f"{key.kind.rstrip('s')} {endpoint.endpoint}" for key, endpoint in endpoints.items() if key not in others]


def _warn_if_shared(config: Config, wanted: _Wanted, names: list[str]) -> None:
    policies = [config.streams[name].overflow for name in names if not config.streams[name].parent]
    drops = "overwrite" in policies and wanted.settings and wanted.settings.socket == "sub"
    if wanted.kind != "listen" and len(policies) > 1 and "block" in policies and not drops:
        log.warning('%s is shared: a full "block" stream will stall the others that are sent to it.', wanted.address)
