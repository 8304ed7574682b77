"""The daemon's end of a program whose `DataLoader` has workers. It says which of their batches it has had."""

import time

from ringbatch.daemon.served_stream import ServedStream
from ringbatch.ingest.peer import Peer
from ringbatch.protocol.channel import Channel
from ringbatch.protocol.messages import Load


class LoaderPeer(Peer):
    """Each message is the number of a lease."""

    def __init__(self, channel: Channel, served: ServedStream, hello: Load) -> None:
        super().__init__(channel, served.loop, served.refusals, int)
        self._served, self._program = served, hello.program
        self._receipts = served.ledger.open_receipts(hello.program)
        self._receipts.has_no_name = hello.has_no_group
        self.send(served.queue.welcome())

    def handle(self, messages: list[int]) -> None:
        for lease in messages:
            self._receipts.settle(lease)
        self._served.audience.deliver(())

    def drop(self) -> None:
        """The workers of a program that was killed live on for seconds, and its next run must not wait for them."""
        super().drop()
        for hang_up in self._receipts.hang_up_on_workers.copy():
            hang_up()
        self._served.audience.deliver(self._served.ledger.close_receipts(self._program, time.monotonic()))
