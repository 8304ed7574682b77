"""`Dataset` under a real `DataLoader`: epochs that are left early, and epochs that end with the stream."""

import copy
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import warnings

import pytest
from torch.utils.data import ChainDataset, DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

import ringbatch as rb
from ringbatch.consumer import consumer
from tests.support import roles
from tests.support.helpers import COMMAND, PATIENCE, numbered, numbers, run, wait_until

SPEC = "int32[3,5,7]"
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def daemon(spawn, monkeypatch):
    """A wrong wait at an end outlasts the loaders' timeout."""
    monkeypatch.setattr(consumer, "RESTART_PATIENCE", 10 * PATIENCE)

    def start(capacity=256, overflow="block", spec=SPEC):
        spawn(roles.serve, {"streams": {"s": spec}, "device": "cpu", "overflow": overflow, "capacity": capacity}).hear()

    return start


def send(start, stop, end=True):
    with rb.Producer("robot", "s") as producer:
        producer.extend(numbered(start, stop))
        if end:
            producer.end()


def loader_of(dataset=None, workers=2, batch_size=None, **options):
    dataset = rb.Dataset("robot", "s", 4) if dataset is None else dataset
    return DataLoader(dataset, batch_size, num_workers=workers, timeout=PATIENCE if workers else 0, **options)


def frames(batches):
    return [number for batch in batches for number in numbers(batch.tensor)]


def epochs(loader, steps):
    """Short ones, until the stream ends."""
    while True:
        yield from (epoch := list(itertools.islice(loader, steps)))
        if len(epoch) < steps:
            return


def attached():
    return rb.status("robot")["streams"]["s"]["consumers"]


def taken():
    return sum(entry["received"] for entry in attached())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_gets_no_frame_twice(daemon, spawn, monkeypatch, workers):
    monkeypatch.setattr(consumer, "RESTART_PATIENCE", 0.1)
    daemon(capacity=16)
    writer = spawn(roles.produce, "robot", "p", 0, 203)
    writer.pipe.send("go")
    loader = loader_of(workers=workers)
    pairs = [pair for batch in loader for pair in zip(numbers(batch.tensor), batch.seqs, strict=True)]
    assert sorted(pairs) == [(n, n) for n in range(203)] and list(loader) == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"persistent_workers": True},
        {"prefetch_factor": 5, "workers": 3},
        {"in_order": False},
        pytest.param({"pin_memory": True}, marks=pytest.mark.cuda),
        pytest.param({"pin_memory": True, "persistent_workers": True}, marks=pytest.mark.cuda),
        pytest.param({"multiprocessing_context": "spawn", "prefetch_factor": 6}, marks=pytest.mark.slow),
        pytest.param({"multiprocessing_context": "spawn", "persistent_workers": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_epochs_that_are_left_early_give_every_frame_once(daemon, options):
    daemon()
    send(0, 90)
    assert sorted(frames(epochs(loader_of(**options), 5))) == list(range(90))


def test_prefetched_batches_come_in_order_and_do_not_pile_up(daemon):
    daemon()
    send(0, 60)
    dataset, got = rb.Dataset("robot", "s", 4), []
    for _ in range(15):
        got.append(next(iter(loader_of(dataset, 1, prefetch_factor=3))))
        assert sum(map(len, dataset._epochs.prefetched.values())) <= 3
    assert frames(got) == list(range(60))


def test_a_prefetched_batch_keeps_its_count_of_missed_frames(daemon):
    daemon(capacity=8, overflow="overwrite")
    send(0, 4, end=False)
    loader = loader_of(workers=1, prefetch_factor=1)
    epoch = iter(loader)
    wait_until(lambda: taken() == 4)
    send(4, 100)
    got = [next(epoch)]
    wait_until(lambda: taken() == 8)
    del epoch
    got += loader
    assert got[1].missed > 0 and len(frames(got)) + sum(batch.missed for batch in got) == 100


def test_batches_that_the_loop_never_looked_at_do_not_come_again(daemon):
    daemon()
    send(0, 80)
    loader = loader_of()
    assert sum(1 for _ in itertools.islice(loader, 7)) == 7
    assert sum(1 for _ in loader) == 13


def test_what_collate_fn_made_comes_again_but_only_to_a_loader_that_collates_alike(daemon):
    daemon()
    send(0, 80)
    dataset = rb.Dataset("robot", "s", 4)

    def collating():
        return loader_of(dataset, collate_fn=lambda batch: numbers(batch.tensor))

    epoch = iter(collating())
    got = next(epoch)
    wait_until(lambda: taken() == 20)
    del epoch
    got += frames(itertools.islice(loader_of(dataset), 2))
    got += itertools.chain(*itertools.islice(collating(), 4))
    assert sorted(got + frames(loader_of(dataset, 0))) == list(range(80))


def test_items_of_several_batches_stay_whole(daemon):
    daemon()
    send(0, 240)
    items = list(epochs(loader_of(workers=1, batch_size=3, collate_fn=frames, drop_last=True), 3))
    assert items == [list(range(n, n + 12)) for n in range(0, 240, 12)]


def test_a_subclass_that_reads_for_ever_can_be_left(daemon):
    class Endless(rb.Dataset):
        def __iter__(self):
            while True:
                yield from (numbers(batch.tensor) for batch in super().__iter__())

    daemon()
    send(0, 40, end=False)
    loader = loader_of(Endless("robot", "s", 4), 1)
    assert [n for _ in range(5) for item in itertools.islice(loader, 2) for n in item] == list(range(40))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_worker_that_waits_for_frames_leaves_with_its_epoch(daemon, persistent):
    daemon()
    send(0, 8, end=False)
    loader, others = loader_of(workers=1, persistent_workers=persistent), multiprocessing.active_children()
    epoch = iter(loader)
    (worker,) = set(multiprocessing.active_children()) - set(others)
    first = next(epoch)
    wait_until(lambda: taken() == 8)
    del epoch
    wait_until(lambda: not attached())
    assert worker.is_alive() == persistent
    assert frames([first, next(iter(loader))]) == list(range(8))


@pytest.mark.parametrize("persistent", [False, True])
def test_an_iterator_that_is_replaced_loses_nothing(daemon, persistent):
    daemon()
    send(0, 80)
    loader, got = loader_of(persistent_workers=persistent), []
    for _ in range(4):
        epoch = iter(loader)
        got += [next(epoch), next(epoch)]
    assert sorted(frames([*got, *epoch])) == list(range(80))


def test_a_copy_of_the_dataset_does_not_repeat_prefetched_batches(daemon):
    daemon()
    send(0, 40)
    dataset = rb.Dataset("robot", "s", 4)
    epoch = iter(loader_of(dataset))
    wait_until(lambda: taken() == 16)
    del epoch
    assert sorted(frames(loader_of(copy.deepcopy(dataset)))) == list(range(16, 40))
    assert sorted(frames(loader_of(dataset))) == list(range(16))


def test_a_batch_that_collate_fn_lost_after_the_loop_was_left_is_told_of(daemon):
    def picky(batch):
        assert batch.seqs[0] != 4, "not this one"
        return batch

    daemon()
    send(0, 40)
    loader = loader_of(workers=1, prefetch_factor=3, collate_fn=picky)
    epoch = iter(loader)
    wait_until(lambda: taken() == 12)
    with pytest.warns(RuntimeWarning, match="(?s)lost batches.*not this one"):
        del epoch
    assert frames(loader) == [*range(4), *range(8, 40)]


@pytest.mark.slow
def test_a_killed_worker_is_told_of_and_the_next_epoch_carries_on(daemon):
    daemon()
    send(0, 40)
    loader, others = loader_of(workers=1), multiprocessing.active_children()
    epoch = iter(loader)
    (worker,) = set(multiprocessing.active_children()) - set(others)
    wait_until(lambda: taken() == 8)
    with pytest.raises(RuntimeError, match="killed"):
        worker.kill()
        wait_until(lambda: False)  # Torch raises from its signal handler, which a single long wait would put off.
    with pytest.warns(RuntimeWarning, match="lost batches"):
        del epoch
    assert frames(loader) == list(range(8, 40))


def test_a_dataset_inside_another_warns_that_it_cannot_keep_prefetched_batches(daemon):
    daemon()
    send(0, 8)
    loader = loader_of(ChainDataset([rb.Dataset("robot", "s", 4)]), 1, worker_init_fn=raise_warnings)
    with pytest.raises(RuntimeWarning, match="inside another dataset"):
        list(loader)


def raise_warnings(_):
    warnings.simplefilter("error", RuntimeWarning)


def test_other_loaders_keep_the_iterator_of_torch():
    assert rb.Dataset and type(iter(DataLoader([1]))).__module__ == DataLoader.__module__


INTERRUPTED = """
import ringbatch as rb, threading, torch
loader, got = torch.utils.data.DataLoader(rb.Dataset("robot", "s", 4), None, num_workers=2), []
try:
    for batch in loader:
        got += batch.seqs.tolist()
        print("working", flush=True)
        threading.Event().wait()
except KeyboardInterrupt:
    print(sorted(got + [int(seq) for batch in loader for seq in batch.seqs]))
"""


@pytest.mark.slow
def test_ctrl_c_loses_no_prefetched_batch(daemon, launch):
    daemon()
    send(0, 80)
    program = launch(sys.executable, "-c", INTERRUPTED, start_new_session=True)
    assert program.stdout.readline() == "working\n"
    wait_until(lambda: taken() == 20)
    os.killpg(program.pid, signal.SIGINT)
    assert program.communicate(timeout=PATIENCE) == (f"{list(range(80))}\n", "")


@pytest.mark.parametrize("options", [{"workers": 0}, {}, {"persistent_workers": True}], ids=str)
def test_an_epoch_waits_for_the_frames_that_follow_the_last_end(daemon, options):
    daemon()
    loader = loader_of(**options)

    def send_when_awaited(start):
        wait_until(lambda: len(attached()) == max(1, loader.num_workers))
        send(start, start + 10)

    for start in (0, 10, 20):
        wait_until(lambda: not attached())
        epoch = iter(loader)
        (sender := threading.Thread(target=send_when_awaited, args=[start])).start()
        assert sorted(frames(epoch)) == list(range(start, start + 10))
        sender.join()


def test_a_worker_that_comes_after_the_end_of_its_own_epoch_does_not_wait(daemon):
    daemon()
    send(0, 4)
    has_read = multiprocessing.Event()

    def read(batch):
        has_read.set()
        return batch

    def come_late(worker):
        if worker:
            has_read.wait()
            wait_until(lambda: not attached())

    assert frames(loader_of(collate_fn=read, worker_init_fn=come_late)) == list(range(4))


def test_an_end_that_was_only_prefetched_ends_the_next_epoch_at_once(daemon):
    daemon()
    send(0, 8)
    loader = loader_of(workers=1, prefetch_factor=4)
    epoch = iter(loader)
    first = next(epoch)
    wait_until(lambda: not attached())
    del epoch
    assert frames([first, *loader]) == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"workers": 0}, {}, {"persistent_workers": True}], ids=str)
def test_each_replay_is_one_epoch(daemon, launch, tmp_path, options):
    daemon()
    send(0, 30)
    assert run("record", "robot", tmp_path / "run.mcap", "--last").returncode == 0
    loader = loader_of(**options)
    assert sorted(frames(loader)) == list(range(30))
    for _ in range(3):
        replay = launch(*COMMAND, "replay", "robot", tmp_path / "run.mcap", "--end")
        assert sorted(frames(loader)) == list(range(30))
        assert replay.wait(PATIENCE) == 0


def test_ctrl_c_while_a_batch_is_being_fetched_loses_none(daemon, monkeypatch):
    daemon()
    send(0, 40)
    loader, fetch = loader_of(workers=1), _MultiProcessingDataLoaderIter._get_data

    def interrupted(items):
        monkeypatch.setattr(_MultiProcessingDataLoaderIter, "_get_data", fetch)
        data = fetch(items)
        signal.raise_signal(signal.SIGINT)
        return data

    monkeypatch.setattr(_MultiProcessingDataLoaderIter, "_get_data", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(iter(loader))
    assert frames(loader) == list(range(40))


def train(pipe, options, steps):
    loader, seen = DataLoader(rb.Dataset("robot", "s", 5, **options), batch_size=None, num_workers=2), []
    for batch in itertools.islice(loader, steps):
        seen.append((batch.tensor.tolist(), batch.redelivered))
    pipe.send(seen)


@pytest.mark.parametrize("options", [{"group": "train"}, {}], ids=["a named group", "no group"])
def test_a_script_that_is_run_again_gets_what_its_loader_had_prefetched(spawn, options):
    with rb.Server({"streams": {"s": "int64[]"}, "overflow": "block", "capacity": 32, "device": "cpu"}):
        with rb.Producer("robot", "s") as producer:
            first = spawn(train, options, 3)
            producer.extend(list(range(32)))
            producer.flush()
            producer.extend(list(range(32, 45)))
            before = first.hear()
            first.process.join()
            second = spawn(train, options, 99)
            producer.extend(list(range(45, 100)))
            producer.end()
            after = second.hear()
        assert {number for numbers, _ in before + after for number in numbers} == set(range(100))
        assert any(redelivered for _, redelivered in after)
