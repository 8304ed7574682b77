"""A daemon's streams and endpoints, and how they change from one config to the next."""

import contextlib
import logging
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from ringbatch.daemon.config import Config, StreamSettings
from ringbatch.daemon.derivation import Derivation
from ringbatch.daemon.report import describe
from ringbatch.daemon.served_stream import ServedStream, new_segment
from ringbatch.errors import Error, ResourceError, needing_descriptors
from ringbatch.ingest.decoding.camera import Camera, check_can_open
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
from ringbatch.ring.stream import Segment
from ringbatch.transform.workers import worker_pool

log = logging.getLogger("ringbatch")

# Each stream of a config, with its new memory if it needs any.
Prepared: TypeAlias = dict[str, tuple[ServedStream, Segment | None]]


class Endpoint(Protocol):
    endpoint: str
    auth: ZmqAuth

    def serve(self, queues: Mapping[str, IngestQueue], settings: Any = None) -> None: ...

    def close(self) -> None: ...


class _Wanted(NamedTuple):
    """An endpoint, as a config describes it. One that is in the next config too stays open."""

    kind: str  # "listen", "pull" or "inputs".
    address: str
    connection: object  # An input's settings that need a new socket.
    key: object
    number: int  # Among those that are otherwise the same, such as several with the port "*".


class Registry:
    def __init__(self, loop: Loop, refusals: Refusals) -> None:
        self._loop, self._refusals = loop, refusals
        self._pool = worker_pool()
        self._decoders = DecoderProcesses(loop, refusals)
        self._config: Config | None = None
        self.streams: dict[str, ServedStream] = {}
        self._removed = weakref.WeakSet[ServedStream]()
        self._derivations: dict[str, Derivation] = {}
        self._endpoints: dict[_Wanted, Endpoint] = {}
        self._cameras: dict[str, Camera] = {}

    def prepare(self, config: Config) -> Prepared:
        """Makes the memory that a config needs, which takes long, so this is not for the loop."""
        for name, camera in config.cameras.items():
            check_can_open(name, camera)
        prepared: Prepared = {}
        try:
            for name, settings in config.streams.items():
                served = self.streams.get(name)
                served = served if served and served.settings.spec.fields == settings.spec.fields else None
                segment = new_segment(settings, served)
                prepared[name] = served or self._new_stream(name, settings, segment), segment
        except BaseException:
            self._discard(prepared)
            raise
        return prepared

    def apply(self, config: Config, prepared: Prepared) -> dict[str, list[str]]:
        """Changes all or, if it raises, nothing. Returns what was added, changed and removed, and any frames lost."""
        before, old, streams = dict(self._endpoints), self.streams, {name: prepared[name][0] for name in prepared}
        changed = [name for name in streams if name in old and old[name].settings != config.streams[name]]
        try:
            for name, served in streams.items():
                served.check_change(config.streams[name])
            self._open_endpoints(config, streams)
        except BaseException:
            self._discard(prepared)
            raise
        old_inputs, inputs = dict(_endpoints_of(self._config or config)), []
        self._config, self.streams = config, streams
        for name in changed:
            if streams[name] is old[name]:
                streams[name].change(config.streams[name], prepared[name][1])
            else:  # What the old stream loses is counted where `status` still shows it.
                streams[name].queue.tracker = old[name].queue.tracker
        lost = self._change_derivations()
        cameras = self._change_cameras(config)
        for wanted, (names, given) in _endpoints_of(config):
            self._endpoints[wanted].auth.change_access(config.access)
            self._endpoints[wanted].serve({name: streams[name].queue for name in names}, given)
            if wanted in before and old_inputs[wanted][1] != given:
                inputs.append(f"input {self._endpoints[wanted].endpoint}")
            if wanted not in before or any(name in changed or name not in old for name in names):
                _warn_if_shared(config, wanted, names, given)
        for name, served in old.items():
            if served is not streams.get(name):
                self._removed.add(served)
                lost[name] += served.remove()
        return {
            "added": [f"stream {name}" for name in streams if name not in old]
            + _names(self._endpoints, before)
            + cameras["added"],
            "changed": [f"stream {name}" for name in changed] + inputs + cameras["changed"],
            "removed": [f"stream {name}" for name in old if name not in streams]
            + _names(before, self._endpoints)
            + cameras["removed"],
        } | ({"lost": [f"{lost[name]} unread frames of stream {name}" for name in +lost]} if +lost else {})

    def stream(self, name: str) -> ServedStream:
        return find(self.streams, name)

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
        for derivation in self._derivations.values():
            derivation.give_up()
        for camera in self._cameras.values():
            camera.close()
        for served in (*self.streams.values(), *self._removed):
            served.close()
        self._pool.shutdown()
        self.streams, self._derivations, self._cameras = {}, {}, {}

    def _new_stream(self, name: str, settings: StreamSettings, segment: Segment | None) -> ServedStream:
        assert segment
        served = ServedStream(name, settings, segment, self._loop, self._pool)
        served.queue.decoders = PushedPackets(served.queue, self._decoders)
        return served

    def _change_cameras(self, config: Config) -> dict[str, list[str]]:
        old, cameras, changed = self._cameras, dict[str, Camera](), []
        for name, settings in config.cameras.items():
            queues, camera = [self.streams[stream].queue for stream in settings.streams], old.get(name)
            if camera and (camera.settings != settings or camera.queues != queues):
                changed.append(f"camera {name}")
                if camera.settings.connection == settings.connection:
                    camera.change(settings, queues)
                else:
                    camera = None
            cameras[name] = camera or Camera(name, settings, queues, self._decoders)
            cameras[name].allow_logins()
        for name, camera in old.items():
            if camera is not cameras.get(name):
                camera.close()
        self._cameras = cameras
        return {
            "added": [f"camera {name}" for name in cameras if name not in old],
            "changed": changed,
            "removed": [f"camera {name}" for name in old if name not in cameras],
        }

    def _change_derivations(self) -> Counter[str]:
        """Returns how many frames each derived stream that is removed has left unread in its parent."""
        lost, derivations = Counter[str](), self._derivations
        starts = {name: served.ledger.first_unread() for name, served in self.streams.items()}
        for name, old in list(derivations.items()):
            if old.child is not self.streams.get(name):
                lost[name] = derivations.pop(name).give_up()
        for name, child in self.streams.items():
            last, parent = derivations.get(name), self.streams.get(child.settings.parent or "")
            if last and last.parent is parent and not last.is_finishing:
                last.follow_change()
                continue
            if last:
                last.finish(is_parent_removed=last.parent is not self.streams.get(last.parent.name))
            if parent:
                derivations[name] = Derivation(parent, child, starts[parent.name], last)
        return lost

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
                opened[key] = self._open(key, config, streams, *wanted[key])
        except BaseException:
            for endpoint in opened.values():
                endpoint.close()
            for key, routes in _endpoints_of(self._config) if self._config else ():
                with self._noting_errors():
                    if self._config and key in closed:
                        old[key] = self._open(key, self._config, self.streams, *routes)
            raise
        for key in leaving:
            if key in old:
                old[key].close()
        self._endpoints = {key: opened.get(key) or old[key] for key in wanted}

    def _open(
        self, wanted: _Wanted, config: Config, streams: dict[str, ServedStream], names: list[str], given: Input | None
    ) -> Endpoint:
        queues = {name: streams[name].queue for name in names}
        with needing_descriptors():
            auth = ZmqAuth(self._loop, config.access, self._refusals)
            try:
                if given:
                    return Subscriber(auth, given, queues)
                return (Router if wanted.kind == "listen" else Pull)(auth, wanted.address, queues)
            except BaseException:
                auth.close()
                raise

    def _discard(self, prepared: Prepared) -> None:
        for served, segment in prepared.values():
            if served is not self.streams.get(served.name):
                served.stream.all_segments()
            if segment:
                self._pool.submit(segment.close)

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._refusals.add(ResourceError(f"an endpoint is lost after a reload that failed: {error}"))


def _endpoints_of(config: Config) -> Iterator[tuple[_Wanted, tuple[list[str], Input | None]]]:
    """Each endpoint, with the streams that it takes frames for, and its settings if it is an input."""
    key, everything, seen = config.access.key, list(config.streams), Counter[Any]()
    described: list[tuple[Any, ...]] = [("listen", address, None, key, everything, None) for address in config.listen]
    described += [("pull", address, None, key, names, None) for address, names in config.pull]
    for one in config.inputs:
        described.append(("inputs", one.endpoint, one.connection, one.binds and key, [*one.streams] or everything, one))
    for *identity, names, given in described:
        seen[tuple(identity)] += 1
        yield _Wanted(*identity, seen[tuple(identity)]), (names, given)  # type: ignore[call-arg]


def _names(endpoints: dict[_Wanted, Endpoint], others: dict[_Wanted, Endpoint]) -> list[str]:
    return [f"{key.kind.rstrip('s')} {endpoint.endpoint}" for key, endpoint in endpoints.items() if key not in others]


def _warn_if_shared(config: Config, wanted: _Wanted, names: list[str], given: Input | None) -> None:
    policies = [config.streams[name].overflow for name in names if not config.streams[name].parent]
    drops = "overwrite" in policies and given and given.socket == "sub"
    if wanted.kind != "listen" and len(policies) > 1 and "block" in policies and not drops:
        log.warning('%s is shared: a full "block" stream will stall the others that are sent to it.', wanted.address)
