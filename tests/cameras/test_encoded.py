"""`push_encoded`, and the `encoding` key of plain senders."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import psutil
import pytest
import torch
import zmq

import ringbatch as rb
from ringbatch.frames.packet import Packet
from tests.support.helpers import PATIENCE, slow, wait_until
from tests.support.recordings import recording
from tests.support.rig import Rig
from tests.support.video import CONVERT, SPEC, clip, is_whole, number_of, picture, still


def push(rig, packets, encoding, source="a", **options):
    for number, data in packets:
        labels = {"stamp": 1000 + number, "meta": {"n": number}, "timeout": PATIENCE} | options
        if rig.embedded:
            rig.ring.push_encoded(data, encoding, source=source, **labels)
        else:
            rig.producer(source).push_encoded(data, encoding, **labels)


def rows(consumer):
    """Until the end, each frame's source, seq and number, having checked its pixels and labels."""
    found = []
    for batch in consumer:
        frame, number = batch.tensor[0], batch.meta[0]["n"]
        assert is_whole(frame) and number_of(frame) == number % 50 and batch.stamps[0] == 1000 + number
        found.append((batch.sources[0], int(batch.seqs[0]), number))
    return found


def numbers_of(found, source):
    return [number for name, _, number in found if name == source]


def decoders():
    return [child for child in psutil.Process().children() if "video.process" in " ".join(child.cmdline())]


@pytest.fixture
def served(cleanup):
    return lambda transport="lane", **settings: Rig(cleanup, transport, "cpu", SPEC, convert=CONVERT, **settings)


def test_every_encoding_gives_its_frames_in_the_order_in_which_they_are_shown(make):
    rig = make(SPEC, convert=CONVERT, capacity=128)
    consumer = rig.consumer()
    kinds = [("h264", 0), ("h264", 2), ("h265", 3), ("jpeg", 0), ("png", 0)]
    for encoding, b_frames in kinds:
        push(rig, clip(encoding, 20, b_frames), encoding, f"{encoding}-{b_frames}")
    rig.end()
    found = rows(consumer)
    for encoding, b_frames in kinds:
        assert [row[1:] for row in found if row[0] == f"{encoding}-{b_frames}"] == [(n, n) for n in range(20)]


@pytest.mark.parametrize("overflow", ["overwrite", "block"])
def test_after_a_gap_or_damage_frames_are_left_out_until_a_key_frame_and_counted(served, overflow):
    rig = served(capacity=256, overflow=overflow)
    consumer = rig.consumer()

    def cut(packets, at):
        return [(n, data[: len(data) * 2 // 3] if n == at else data) for n, data in packets]

    sent = {
        "late": ("h264", clip("h264")[3:], range(10, 20)),
        "missing": ("h264", clip("h264")[:4] + clip("h264")[5:], [*range(4), *range(10, 20)]),
        "missing265": ("h265", clip("h265")[:4] + clip("h265")[5:], [*range(4), *range(10, 20)]),
        "cut": ("h264", cut(clip("h264"), 4), [*range(4), *range(10, 20)]),
        "cut key": ("h264", cut(clip("h264"), 0), range(10, 20)),
        # The B-frames 4 and 5 come out before 6, on which they are built.
        "cut anchor": ("h264", cut(clip("h264", 20, 2), 6), [*range(4), *range(10, 20)]),
        "open gop": ("h265", clip("h265", 30, 3)[2:], range(10, 30)),
        "jpeg": ("jpeg", cut(clip("jpeg"), 4), [*range(4), *range(5, 20)]),
        "png": ("png", cut(clip("png"), 4), [*range(4), *range(5, 20)]),
    }
    for source, (encoding, packets, _) in sent.items():
        push(rig, packets, encoding, source)
    rig.end()
    found = rows(consumer)
    counts = {row["source"]: row for row in rig.status()["sources"]}
    for source, (_, packets, expected) in sent.items():
        assert numbers_of(found, source) == list(expected), source
        assert (counts[source]["frames"], counts[source]["gaps"]) == (len(expected), len(packets) - len(expected))
    with pytest.raises(rb.ResourceError, match=r"6 frames were dropped.*decode their packets"):
        rig.producer("cut").flush(PATIENCE)


def test_a_backlog_that_is_decoded_in_bursts_passes_through_a_ring_shorter_than_a_burst(served):
    rig = served(capacity=3, overflow="block")
    consumer, producer = rig.consumer(), rig.producer("a")
    with ThreadPoolExecutor(1) as pool:
        push(rig, clip("h264", 30, 2), "h264")  # They all wait, since nobody reads yet.
        ending = pool.submit(producer.end)
        assert rows(consumer) == [("a", n, n) for n in range(30)]
        ending.result()


def video_whose_last_frame_has_no_room(served, transport):
    rig = served(transport, capacity=9, overflow="block")
    consumer, producer = rig.consumer(), rig.producer("a")
    push(rig, clip("h264", 10, 2), "h264")
    producer.flush(PATIENCE)  # The decoder holds the last pictures back, in case more packets come.
    producer.end()
    return rig, consumer, producer


@pytest.mark.parametrize("transport", ["lane", "zmq"])
def test_a_flush_after_the_end_waits_for_the_pictures_that_the_decoder_held_back(served, monkeypatch, transport):
    rig, consumer, producer = video_whose_last_frame_has_no_room(served, transport)
    looks, listen = [], producer._link._listen
    monkeypatch.setattr(producer._link, "_listen", lambda until: looks.append(until) or listen(until))
    with pytest.raises(rb.Timeout, match=r"the end.*a consumer is slow or absent"):
        producer.flush(0.5)
    assert len(looks) < 20  # It sleeps meanwhile.
    for _ in range(3):
        consumer.get(PATIENCE)
    producer.flush(PATIENCE)
    assert rb.peek(rig.name, "s").seqs.tolist() == [9]


@pytest.mark.parametrize("transport", ["lane", "zmq"])
def test_closing_after_the_end_does_not_wait_for_room_in_a_ring_that_blocks(served, transport):
    _, consumer, producer = video_whose_last_frame_has_no_room(served, transport)
    producer.close(PATIENCE)
    assert rows(consumer) == [("a", n, n) for n in range(10)]


def test_a_ring_raises_for_a_damaged_picture_and_goes_on():
    (_, first), (_, second) = clip("jpeg")[:2]
    with rb.Ring(SPEC, convert=CONVERT, device="cpu") as ring:
        consumer = ring.consumer()
        for torn in first[: len(first) // 2], first[: len(first) // 2] + b"\xff\xd9":
            with pytest.raises(rb.FrameError, match="JPEG can't be read"):
                ring.push_encoded(torn, "jpeg")
        ring.push_encoded(np.frombuffer(second[:-2] + b"\1\1\1" * 4 + second[-2:], np.uint8), " JPG")
        batch = consumer.get(0)
        assert number_of(batch.tensor[0]) == 1 and batch.seqs[0] == 2


@pytest.mark.parametrize(
    ("spec", "convert", "packet", "encoding", "message"),
    [
        (SPEC, CONVERT, b"\0\0\0\x20abc", "h264", "h264_mp4toannexb"),
        (SPEC, CONVERT, b"", "jpeg", "starts with nothing"),
        (SPEC, CONVERT, "text", "jpeg", "must be bytes"),
        (SPEC, CONVERT, b"\xff\xd8", "vp9", "encoding must be"),
        ("float32[<=9,3]", None, b"\xff\xd8", "jpeg", "need a stream of one field"),
        (SPEC, {"max_bytes": 100}, b"\xff\xd8" + bytes(99), "jpeg", "over the limit of 100"),
        (SPEC, None, clip("jpeg")[0][1][:9000], "jpeg", "can't be read"),
        ("uint8[3,90,160]", None, clip("jpeg")[0][1], "jpeg", "set convert.resize"),
        (SPEC, CONVERT | {"max_bytes": 50_000}, still(np.zeros((999, 999), np.uint8), "jpeg"), "jpeg", "999x999"),
        (SPEC, CONVERT | {"max_bytes": 50_000}, still(np.zeros((999, 999), np.uint8), "png"), "png", "has over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_packet_is_refused_with_its_cause(spec, convert, packet, encoding, message):
    with pytest.raises(rb.FrameError, match=message):
        rb.Ring(spec, 2, convert=convert, device="cpu").push_encoded(packet, encoding)


def test_a_large_jpeg_is_decoded_small_but_described_at_its_size():
    pixels = picture(7, (384, 640))
    for originals in False, True:
        convert = {"resize": "letterbox", "originals": originals, "max_bytes": pixels.nbytes}
        with rb.Ring("uint8[3,80,80]", 2, convert=convert, device="cpu") as ring:
            consumer = ring.consumer(2)
            ring.push(pixels)
            ring.push_encoded(still(pixels, "jpeg"), "jpeg")
            batch = consumer.get(0)
            assert batch.meta[0] == batch.meta[1] and number_of(batch.tensor[1][:, 20:60]) == 7
            assert not originals or batch.original(1).shape == (3, 384, 640)


@pytest.mark.filterwarnings("ignore:consumers keep more than hold")
@pytest.mark.parametrize("device", ["pinned", *slow("cpu")])
def test_originals_and_frames_are_those_of_the_same_picture_pushed_raw(cleanup, device):
    convert = {"resize": "letterbox", "scale": 1 / 255, "originals": True, "max_bytes": 50_000}
    rig = Rig(cleanup, "lane", device, "float32[3,64,64]", convert=convert, capacity=4, hold=2, direct=False)
    consumer, held = rig.consumer(2, device="cpu"), []
    for number, data in clip("png", 12):  # Holding them all sends the later ones to the spare.
        rig.push(picture(number))
        push(rig, [(number, data)], "png", "")
        held.append(batch := consumer.get(PATIENCE))
        assert torch.equal(*batch.tensor) and torch.equal(batch.original(0), batch.original(1))
        assert batch.meta[1] == {"n": number, **batch.meta[0]}


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["lane", "zmq"])
def test_block_loses_no_packet_behind_a_slow_consumer(served, transport):
    rig = served(transport, capacity=2, overflow="block")
    consumer, producer = rig.consumer(), rig.producer("a")
    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(push, rig, clip("h264", 100, 2), "h264")
        closing = pool.submit(producer.close, PATIENCE)  # With no end, what the decoder holds back still comes.
        wait_until(lambda: rig.status()["sources"] and rig.status()["sources"][0]["frames"] >= 8)
        assert not pushing.done()
        assert [consumer.get(PATIENCE).meta[0]["n"] for _ in range(100)] == list(range(100))
        pushing.result(), closing.result()


@pytest.mark.slow
def test_a_stream_without_convert_takes_packets_between_frames_that_are_written_in_place(cleanup):
    rig = Rig(cleanup, "lane", "cpu", "uint8[3,96,160]", capacity=8)
    consumer = rig.consumer()
    for number, data in clip("png", 30):
        frame = picture(number).transpose(2, 0, 1)
        push(rig, [(number, data)], "png", "") if number % 3 == 1 else rig.push(frame)
        assert np.array_equal(consumer.get(PATIENCE).tensor[0], frame)


def test_a_plain_sender_needs_only_an_encoding(cleanup):
    config = {"name": "p", "pull": "tcp://127.0.0.1:*", "streams": {"s": {"spec": SPEC, "convert": CONVERT}}}
    server = cleanup.enter_context(rb.Server(config | {"device": "cpu"}))
    consumer = cleanup.enter_context(rb.Consumer("p", "s", 16))
    consumer.connect(PATIENCE)
    socket = cleanup.enter_context(cleanup.enter_context(zmq.Context()).socket(zmq.PUSH))
    socket.connect(server.pull[0])
    packets = [data for _, data in clip("h264")]
    picture_at = packets[0].index(b"\0\0\1\x65")
    # As hardware encoders do, it gives its parameter sets once, apart. The second key frame has none.
    packets[:1] = packets[0][:picture_at], packets[0][picture_at:]
    packets[11] = packets[11][packets[11].index(b"\0\0\1\x65") :]
    packets[7] = b"rubbish"
    for data in packets:
        socket.send_multipart([b"s", msgpack.packb({"encoding": "h264"}), data])
    batch = consumer.get(PATIENCE)
    assert [number_of(frame) for frame in batch.tensor] == batch.seqs.tolist() == [*range(6), *range(10, 20)]
    assert rb.status("p")["streams"]["s"]["gaps"] == 4


def test_packets_from_a_tap_give_the_same_frames_again(served):
    rig, packets = served(), list[Packet]()
    rig.server._service.contents.streams["s"].queue.taps.append(packets.append)
    consumer = rig.consumer()
    rig.producer("a").info = {"K": 1}
    push(rig, clip("h264", 30, 2)[2:], "h264")
    rig.end()
    first = rows(consumer)
    assert [packet.shown for packet in packets] == [False] * 8 + [True] * 20
    assert [packet.key for packet in packets].count(True) == 2
    for packet in list(packets):
        rig.producer("a")._push_packet(packet, PATIENCE)
    rig.end()
    assert rows(consumer) == first == [("a", n - 2, n) for n in range(10, 30)]
    assert [packet.label for packet in packets[36:]] == [packet.label for packet in packets[8:28]]


@pytest.mark.parametrize("blow", slow(signal.SIGKILL, signal.SIGSTOP))
def test_a_decoder_that_dies_or_freezes_costs_the_frames_up_to_the_next_key_frame(served, blow):
    rig = served()
    consumer, packets = rig.consumer(), clip("h264")
    push(rig, packets[:3], "h264")
    rig.producer("a").flush(PATIENCE)
    (process,) = decoders()
    os.kill(process.pid, blow)
    push(rig, packets[3:10], "h264")
    wait_until(lambda: rig.status()["gaps"] == 7)
    push(rig, packets[10:], "h264")
    rig.end()
    assert numbers_of(rows(consumer), "a") == [0, 1, 2, *range(10, 20)]
    rig.server.close()
    assert not decoders()


@pytest.mark.parametrize(("encoding", "b_frames"), [("h264", 0), ("h264", 2), ("h265", 3)])
def test_video_goes_on_through_reloads_between_its_key_frames_and_is_recorded_once(
    cleanup, tmp_path, encoding, b_frames
):
    def config(capacity):
        return {
            "streams": {"s": {"spec": SPEC, "convert": CONVERT}},
            "capacity": capacity,
            "overflow": "block",
            "device": "cpu",
        }

    server = cleanup.enter_context(rb.Server(config(64)))
    consumer = cleanup.enter_context(rb.Consumer("robot", "s"))
    consumer.connect(PATIENCE)
    with ThreadPoolExecutor(1) as pool, rb.Producer("robot", "s") as producer, recording("robot", tmp_path / "a.mcap"):
        reading = pool.submit(rows, consumer)
        for index, (number, data) in enumerate(clip(encoding, 30, b_frames)):
            if index in (13, 17):
                producer.flush(PATIENCE)
                wait_until(lambda: len(rb.status("robot")["streams"]["s"]["consumers"]) == 2)
                server.reload(config(64 + index))
            producer.push_encoded(data, encoding, stamp=1000 + number, meta={"n": number})
        producer.end()
        producer.flush(PATIENCE)
        assert sorted(number for _, _, number in reading.result(PATIENCE)) == list(range(30))
    assert rb.status("robot")["streams"]["s"]["gaps"] == 0
    recorded = rb.Recording(tmp_path / "a.mcap")
    assert sorted((item.meta["n"], number_of(item.frame)) for item in recorded) == [(n, n) for n in range(30)]
