"""The `.db3` files of ROS 2 bags."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ringbatch.errors import FrameError
from ringbatch.files.bags.storage import Message, Storage, Topic, as_places


class SqliteFile(Storage):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open() as database:
            rows = database.execute("SELECT id, name, type, serialization_format FROM topics")
            self._topics = {
                key: Topic(str(name), str(kind), str(encoding or "cdr")) for key, name, kind, encoding in rows
            }

    def topics(self) -> dict[Topic, int | None]:
        counts = dict.fromkeys(self._topics.values(), 0)
        try:
            with self._open() as database:
                for key, count in database.execute("SELECT topic_id, count(*) FROM messages GROUP BY topic_id"):
                    if key in self._topics:
                        counts[self._topics[key]] += count
        except sqlite3.DatabaseError:
            return dict.fromkeys(counts)
        return {**counts}

    def messages(self, topic: Topic) -> Iterator[Message | FrameError]:
        with self._open() as database:
            listed, failure = self._listed(database, topic)
            for recorded, row in sorted(listed):
                try:
                    yield Message(recorded, *database.execute("SELECT data FROM messages WHERE id=?", [row]).fetchone())
                except sqlite3.DatabaseError as error:
                    yield self.damage(f"the message in row {row} is damaged ({error})")
            if failure:
                yield self.damage(f"it is cut off or damaged after {len(listed)} messages ({failure})")

    def places(self, topic: Topic) -> NDArray[np.int64]:
        with self._open() as database:
            return as_places((max(0, recorded), row, 0) for recorded, row in self._listed(database, topic)[0])

    def message_at(self, outer: int, inner: int) -> bytes:
        with self._open() as database:  # Anew each time, since a connection must not cross a fork.
            return bytes(database.execute("SELECT data FROM messages WHERE id=?", [outer]).fetchone()[0])

    def _listed(self, database: sqlite3.Connection, topic: Topic) -> tuple[list[tuple[int, int]], Exception | None]:
        listed = []
        try:
            # The table's own order gets furthest in a file that is cut off.
            for recorded, row, key in database.execute("SELECT timestamp, id, topic_id FROM messages NOT INDEXED"):
                if self._topics.get(key) == topic:
                    listed.append((recorded, row))
        except sqlite3.DatabaseError as error:
            return listed, error
        return listed, None

    def _open(self) -> "contextlib.closing[sqlite3.Connection]":
        # A killed recorder leaves its last messages in a log beside the file, which "immutable" would ignore.
        mode = "mode=ro" if Path(f"{self.path}-wal").exists() else "immutable=1"
        database = sqlite3.connect(f"{self.path.resolve().as_uri()}?{mode}", uri=True, check_same_thread=False)
        database.execute("PRAGMA writable_schema=ON")  # Writes nothing, but lets SQLite open a file that is cut off.
        return contextlib.closing(database)
