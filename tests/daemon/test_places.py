"""`consumers = N` holds at all times: a "block" stream keeps the place of a consumer that is away."""

import threading

import pytest

import ringbatch as rb
from tests.support.helpers import PATIENCE, run, wait_until

TOTAL = 60


@pytest.fixture
def line(make):
    """A stream for two, whose archiver reads all that comes. Its ten first frames are there."""

    def start(**settings):
        rig = make("int64[]", **{"capacity": 16, "overflow": "block", "consumers": 2} | settings)
        archiver = rig.consumer()
        threading.Thread(target=lambda: [None for _ in archiver], daemon=True).start()
        rig.extend(list(range(10)))
        return rig

    return start


def read(consumer, count):
    return [int(consumer.get(PATIENCE).tensor) for _ in range(count)]


def send_the_rest(rig):
    (sender := threading.Thread(target=rig.extend, args=(list(range(10, TOTAL)),), daemon=True)).start()
    return sender


def is_full(rig, frames):
    return rig.ring._stream.ledger.window.head == frames if rig.embedded else rig.status()["frames"] == frames


def leave(rig, consumer, failure):
    consumer.__exit__(failure)
    wait_until(lambda: rig.embedded or len(rig.status()["consumers"]) == 1)


@pytest.mark.parametrize(
    ("options", "failure"),
    [
        ({}, RuntimeError),
        ({"start": "now"}, OSError),
        ({"group": "g"}, None),
        ({"group": "g", "redeliver": False}, OSError),
    ],
)
def test_a_model_that_restarts_goes_on_where_it_was(line, options, failure):
    rig = line()
    model = rig.consumer(**options | {"start": "oldest"})
    assert read(model, 6) == list(range(6))
    leave(rig, model, failure)
    viewer, sender = rig.consumer(latest=True), send_the_rest(rig)
    wait_until(lambda: is_full(rig, 6 + 16))
    assert viewer.get(PATIENCE).tensor.tolist() == [21]  # It fills no place.
    model = rig.consumer(**options)
    assert (read(model, TOTAL - 6), model.missed) == (list(range(6, TOTAL)), 0)
    sender.join(PATIENCE)


def test_close_frees_the_place_and_what_passes_is_counted(line):
    rig = line()
    model = rig.consumer()
    read(model, 6)
    leave(rig, model, None)
    rig.extend(list(range(10, TOTAL)))
    batch = rig.consumer().get(PATIENCE)
    assert (int(batch.tensor), batch.missed) == (TOTAL - 16, TOTAL - 16 - 6)


@pytest.mark.parametrize("settings", [{"consumer_timeout": 0.3}, {"consumers": 1}], ids=["timed out", "not needed"])
def test_what_passes_while_a_dead_model_is_not_waited_for_is_counted(line, settings):
    rig = line(**settings)
    model = rig.consumer()
    read(model, 6)
    leave(rig, model, RuntimeError)
    rig.extend(list(range(10, TOTAL)))
    batch = rig.consumer().get(PATIENCE)
    assert (int(batch.tensor), batch.missed) == (TOTAL - 16, TOTAL - 16 - 6)
    assert rig.embedded or rig.status()["missed"] == batch.missed


def test_a_place_is_kept_from_when_too_few_are_left(line):
    rig = line()
    model, guest = rig.consumer(), rig.consumer()
    read(model, 6)
    model.__exit__(RuntimeError)
    wait_until(lambda: rig.embedded or len(rig.status()["consumers"]) == 2)
    leave(rig, guest, None)
    send_the_rest(rig)
    wait_until(lambda: is_full(rig, 6 + 16))
    assert read(rig.consumer(), TOTAL - 6) == list(range(6, TOTAL))


def test_a_recorder_takes_no_models_place_and_each_model_finds_its_own(cleanup, monkeypatch, tmp_path):
    def model(role):
        monkeypatch.setattr("sys.argv", ["model.py", role])
        return rb.Consumer("robot", "s")

    cleanup.enter_context(
        rb.Server({"streams": {"s": "int64[]"}, "device": "cpu", "overflow": "block", "consumers": 2})
    )
    models = {role: model(role) for role in ("fast", "slow")}
    with rb.Producer("robot", "s") as producer:
        producer.extend(list(range(10)))
    for role, count in ("slow", 2), ("fast", 7):
        read(models[role], count), models[role].__exit__(RuntimeError)
    wait_until(lambda: len(rb.status("robot")["streams"]["s"]["empty_places"]) == 2)
    assert not run("record", "robot", tmp_path / "a.mcap", "--seconds", "0.1").returncode
    models = [model(role) for role in ("fast", "slow")]
    assert [read(each, 1) for each in models] == [[7], [2]]


def test_a_guest_that_comes_twice_has_missed_nothing(line):
    rig = line(consumers=1)
    guest = rig.consumer()
    read(guest, 1)
    leave(rig, guest, None)
    rig.extend(list(range(10, TOTAL)))
    assert rig.consumer().get(PATIENCE).missed == 0


def test_status_and_the_log_name_the_empty_place_and_a_removal_says_what_it_loses(cleanup, caplog):
    config = {"streams": {"s": "int64[]"}, "device": "cpu", "overflow": "block", "consumers": 2, "capacity": 4}
    server = cleanup.enter_context(rb.Server(config))
    archiver = cleanup.enter_context(rb.Consumer("robot", "s", 4))
    rb.Consumer("robot", "s", group="qc").close()
    with rb.Producer("robot", "s") as producer:
        producer.extend([0, 1, 2, 3])
    archiver.get(PATIENCE)
    (place,) = wait_until(lambda: rb.status("robot")["streams"]["s"]["empty_places"])
    assert (place["group"], place["behind"], place["blocking"]) == ("qc", 4, True)
    assert 'of group "qc"' in caplog.text and "keeps its place" in caplog.text
    assert "full, and waiting for consumer" in (shown := run("status", "robot").stdout) and "of group qc" in shown
    assert server.reload(config | {"streams": {"t": "int64[]"}})["lost"] == ["4 unread frames of stream s"]
