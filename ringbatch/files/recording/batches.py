"""A consumer's batch as entries. It loads torch."""

from collections.abc import Iterator

import torch

from ringbatch.consumer.batch.batch import Batch
from ringbatch.files.recording.entry import Entry
from ringbatch.files.recording.input_link import WallClock
from ringbatch.frames.check import Offer
from ringbatch.frames.chunk import Label
from ringbatch.frames.spec import Spec
from ringbatch.transform.conversion import stored_spec
from ringbatch.transform.originals import shown_label


def entries_of(stream: str, spec: Spec, batch: Batch, clock: WallClock) -> Iterator[Entry]:
    """Their arrays view the batch."""
    columns, stored, row = [], stored_spec(spec), 0
    for field in spec.fields:
        tensor = batch[field.name].values if field.ragged else batch[field.name]
        array = (tensor.view(torch.int16) if field.dtype == "bfloat16" else tensor).numpy()
        columns.append((field, array, batch[field.name].offsets.tolist() if field.ragged else None))
    for record in batch._records:
        whole = shown_label(stored, record.label)
        for at in range(record.frames):
            label = Label(whole.source, (whole.seq or 0) + at, whole.stamp(at), whole.meta, False, whole.info)
            fields = {
                field.name: Offer(field.dtype, array[rows[row] : rows[row + 1]] if rows else array[row, ...])
                for field, array, rows in columns
            }
            yield Entry(stream, clock.at(record.arrival), label, fields, missed=0 if row else batch.missed)
            row += 1
