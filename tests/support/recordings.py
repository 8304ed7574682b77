"""Commands without a new process, and the frames of a ring or a file in one form."""

import contextlib
import io
import signal
import threading
from types import SimpleNamespace

import torch

import ringbatch as rb
from ringbatch.cli import record as record_command
from ringbatch.cli.app import app
from ringbatch.files.recording.entry import Entry, RecordedStream
from ringbatch.files.recording.output import Output
from ringbatch.files.recording.recorder import Recorder
from ringbatch.files.recording.writer import WriteOptions, Writer
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.spec import Spec
from tests.support.helpers import PATIENCE, numbered


def command(*words):
    """As `run`, but in this process, which has torch already."""
    out, err = io.StringIO(), io.StringIO()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    record_command._note.cache_clear()
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = app(list(map(str, words)), standalone_mode=False) or 0
    except rb.Error as error:
        code = 1
        err.write(f"error: {error}")
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return SimpleNamespace(returncode=code, stdout=out.getvalue(), stderr=err.getvalue())


@contextlib.contextmanager
def recording(name, path, format="ros2"):
    """A live recorder on a thread. The block must end every stream."""
    result = SimpleNamespace(notes=set(), missed=None, stop=False, error=None)
    output = Output(rb.status(name), path, None, None, format, False, result.notes.add, hurried=False)
    recorder = Recorder(name, output, None)

    def work():
        try:
            with contextlib.closing(recorder), output:
                result.missed = recorder.run(lambda: result.stop)
        except rb.Error as error:
            result.error = error

    (thread := threading.Thread(target=work, daemon=True)).start()
    try:
        yield result
        thread.join(PATIENCE)
        assert not thread.is_alive()
    finally:
        result.stop = True
        thread.join()


def held(name, stream):
    """What a ring has."""
    if not rb.status(name)["streams"][stream]["stored"]:
        return []
    batch = rb.peek(name, stream, 10_000)
    labels = zip(batch.sources, batch.seqs.tolist(), batch.stamps.tolist(), batch.meta, batch.info, strict=True)
    return [([batch[key][row] for key in list(batch.keys())], label) for row, label in enumerate(labels)]


def recorded(path, stream, **options):
    return [
        (
            list(item.frame.values()) if isinstance(item.frame, dict) else [item.frame],
            (item.source, item.seq, item.stamp, item.meta, item.info),
        )
        for item in rb.Recording(path, stream, **options)
    ]


def same(found, expected, tolerance=0):
    assert [label for _, label in found] == [label for _, label in expected] and expected
    for (ours, _), (theirs, _) in zip(found, expected, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            bits = [tensor.reshape(-1).view(torch.uint8) for tensor in (a, b)]
            assert torch.equal(*bits) or (tolerance and torch.allclose(a, b, atol=tolerance))


def numbered_entry(number, source="s", seq=None, shape=(2,)):
    fields = {"": Offer("int32", numbered(number, number + 1, shape)[0].numpy())}
    return Entry("s", 1 + number * 10**8, Label(source, number if seq is None else seq, number), fields)


def numbered_options(format, shape=(2,)):
    return WriteOptions({"s": RecordedStream(Spec.parse(f"int32{list(shape)}"))}, format)


def write_numbered(path, count, format="ringbatch", per_chunk=10):
    with Writer(path, numbered_options(format)) as writer:
        for number in range(count):
            writer.write(numbered_entry(number))
            if (number + 1) % per_chunk == 0:
                writer.end_chunk()
    return path
