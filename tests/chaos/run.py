"""Seeded faults among a daemon, producers and consumers. See docs/deployment.md.

python -m tests.chaos.run --faults 1000
python -m tests.chaos.run --minutes 30 --spare-daemon
"""

import argparse
import contextlib
import itertools
import math
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import ringbatch as rb
from tests.chaos import workers
from tests.support import video
from tests.support.helpers import Child, context, free_port, wait_until
from tests.support.relay import Relay

# Each stream's producers. One that is alone writes into the ring.
SHARED = "lane", "lane", "zmq", "zmq"
STREAMS = {"block": SHARED, "overwrite": SHARED, "block.alone": ("lane",), "overwrite.alone": ("lane",)}
FAULTS = {"kill": 5, "stop": 5, "long stop": 0.1, "cut": 3, "swallow": 0.5, "swallow replies": 0.5, "restart": 1}
FAULTS |= {"interrupt": 6, "reload": 4, "kill decoder": 0.5}


class Chaos:
    def __init__(self, cleanup, seed, spare_daemon):
        """With `spare_daemon`, it and the first producer and consumer of each kind live on, so that leaks show."""
        self.dice, self.done = random.Random(seed), Counter()
        self.weights = FAULTS | ({"restart": 0} if spare_daemon else {})
        listen = f"tcp://127.0.0.1:{free_port()}"
        streams = {name: {"spec": workers.SPEC, "overflow": name.partition(".")[0]} for name in STREAMS}
        streams["camera"] = {"spec": video.SPEC, "convert": video.CONVERT}
        streams["video"] = streams["camera"] | {"overflow": "block"}
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        clip = video.write_clip(Path(folder, "clip.mp4"))
        config = {"name": "chaos", "listen": listen, "streams": streams, "capacity": 32, "hold": 64, "device": "cpu"}
        config["cameras"] = {"0.camera": {"url": str(clip), "streams": ["camera"]}}
        self.relays = [cleanup.enter_context(Relay(listen)) for _ in range(2)]
        self.lives, slot = itertools.count(), 0
        self.starters = {"daemon": lambda: Child(workers.serve, config)}
        for (stream, transports), relay in zip(STREAMS.items(), itertools.cycle(self.relays)):
            for number, transport in enumerate(transports):
                address = "chaos" if transport == "lane" else relay.endpoint
                name = f"{stream} {transport} producer {number % 2 if transports is SHARED else 1}"
                self.starters[name] = lambda a=(address, stream), n=number: Child(
                    workers.produce, *a, f"{n}.{next(self.lives)}"
                )
        for stream, transports in (*STREAMS.items(), ("camera", ["camera"])):
            for number, size in enumerate((4, 7) if transports is SHARED else (4,)):
                self.starters[f"{stream} consumer {number}"] = lambda a=(stream, size), s=slot: Child(
                    workers.consume, *a, self.heard, s
                )
                slot += len(transports)
        self.heard, self.upsets = context.RawArray("q", slot + 3), context.RawValue("q")
        self.interruptible = [name for name in self.starters if name != "daemon"]
        self.starters |= {
            "worker 0": lambda: Child(workers.work_in_a_group, "block", self.heard, slot),
            "worker 1": lambda: Child(workers.work_in_a_group, "block", self.heard, slot),
            "video producer 1": lambda: Child(workers.send_video, self.relays[0].endpoint, f"{next(self.lives)}"),
            "video consumer 0": lambda: Child(workers.watch_video, self.heard, slot + 1, self.upsets),
            "recorder 1": lambda: Child(workers.record, "block.alone", folder, self.heard, slot + 2, self.upsets),
        }
        self.immortal = [name for name in self.starters if spare_daemon and not name.endswith("1")]
        self.children, self.stopped, self.samples = {}, {}, []
        cleanup.callback(lambda: [child.kill() for child in self.children.values()])
        self.settle()

    def strike(self, fault=None):
        fault = fault or self.dice.choices(list(self.weights), list(self.weights.values()))[0]
        self.done[fault] += 1
        self.upsets.value += fault in ("restart", "kill decoder")
        if fault == "cut":
            self.dice.choice(self.relays).cut()
        elif "swallow" in fault:
            self.dice.choice(self.relays).swallow(replies_only="replies" in fault)
        elif fault == "interrupt":
            peers = [child for name, child in self.children.items() if name in self.interruptible]
            for child in self.dice.sample(peers, min(4, len(peers))):
                with contextlib.suppress(OSError):  # `tend` tells of its death.
                    child.pipe.send(self.dice.random())
        elif fault in ("reload", "kill decoder"):
            if (daemon := self.children.get("daemon")) and fault == "reload":
                daemon.pipe.send(self.dice.random())
            elif daemon:
                with contextlib.suppress(psutil.NoSuchProcess):
                    for decoder in psutil.Process(daemon.process.pid).children():
                        decoder.kill()
        elif "stop" in fault:
            name = self.dice.choice(list(self.starters))
            self.stopped[name] = time.monotonic() + (
                self.dice.uniform(4, 12) if "long" in fault else self.dice.random()
            )
            if name in self.children:
                os.kill(self.children[name].process.pid, signal.SIGSTOP)
        else:
            mortal = [name for name in self.starters if name not in (*self.immortal, "daemon")]
            if child := self.children.pop("daemon" if fault == "restart" else self.dice.choice(mortal), None):
                child.kill()
        time.sleep(self.dice.uniform(0, 0.2))
        self.tend(revive=self.dice.random() < 0.7)

    def tend(self, revive=True):
        for name, start in self.starters.items():
            if child := self.children.get(name):
                assert child.process.is_alive(), f"{name} ended with {child.process.exitcode}: {last_words(child)}"
                if self.stopped.get(name, math.inf) < time.monotonic():
                    os.kill(child.process.pid, signal.SIGCONT)
                    del self.stopped[name]
            elif revive:
                self.children[name] = start()
                self.stopped.pop(name, None)

    def settle(self):
        """Nothing hangs: once the faults stop, every consumer hears from every producer again."""
        wait_until(lambda: self.tend() or not self.stopped)
        for _ in range(2):  # The first frames may be old ones.
            before = list(self.heard)
            wait_until(
                lambda b=before: self.tend() or all(now > then + 32 for now, then in zip(self.heard, b, strict=True))
            )
        processes = {name: psutil.Process(self.children[name].process.pid) for name in self.immortal}
        self.samples.append({name: (p.memory_full_info().uss, p.num_fds()) for name, p in processes.items()})


def last_words(child):
    with contextlib.suppress(EOFError, OSError):
        return child.pipe.recv()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=0)
    parser.add_argument("--spare-daemon", action="store_true")
    options, began = parser.parse_args(), time.monotonic()
    with contextlib.ExitStack() as cleanup:
        os.environ["RINGBATCH_DIR"] = cleanup.enter_context(tempfile.TemporaryDirectory())
        chaos = Chaos(cleanup, options.seed, options.spare_daemon)
        while chaos.done.total() < options.faults or time.monotonic() < began + 60 * options.minutes:
            for _ in range(10):
                chaos.strike()
            chaos.settle()
        print(f"{chaos.done.total()} faults in {time.monotonic() - began:.0f} s: {dict(chaos.done)}")
        print(f"{sum(chaos.heard)} frames checked; the last daemon refused {rb.status('chaos')['refused']}")
    quarter = max(1, len(chaos.samples) // 4)
    for name in chaos.immortal:
        parts = [[sample[name] for sample in chaos.samples[at * quarter : (at + 1) * quarter]] for at in range(4)]
        medians = [[sorted(column)[len(column) // 2] for column in zip(*part, strict=True)] for part in parts if part]
        print(f"{name}, by quarter:", ", ".join(f"{memory / 1e6:.1f} MB {fds} fds" for memory, fds in medians))


if __name__ == "__main__":
    main()
