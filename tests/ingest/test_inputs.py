"""Publishers that know nothing of ringbatch, using their real packages."""

import io
import struct
import zlib

import msgpack
import numpy as np
import pytest
import zmq

import ringbatch as rb
from tests.support.helpers import PATIENCE, wait_until

imagezmq, cv2 = pytest.importorskip("imagezmq"), pytest.importorskip("cv2")
msgpack_numpy, Image = pytest.importorskip("msgpack_numpy"), pytest.importorskip("PIL.Image")

ORANGE = np.full((16, 24, 3), (255, 102, 0), np.uint8)
FRAME = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
STREAMS = {"raw": "uint8[16,24,3]", "ready": {"spec": "uint8[3,8,8]", "convert": {"color": "bgr", "resize": "crop"}}}


def encoded(pixels, kind):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def stream_status(name="raw"):
    return rb.status("robot")["streams"][name]


@pytest.fixture
def start(cleanup):
    def start(streams=STREAMS, /, **table):
        server = rb.Server({"streams": streams, "device": "cpu", "inputs": [{"streams": list(streams), **table}]})
        return cleanup.enter_context(server).inputs[0]

    return start


@pytest.fixture
def publisher(cleanup):
    """An XPUB socket is a PUB socket that can tell when it has a subscriber."""
    socket = cleanup.enter_context(cleanup.enter_context(zmq.Context()).socket(zmq.XPUB))
    socket.linger, socket.rcvtimeo = 0, PATIENCE * 1000
    socket.bind("tcp://127.0.0.1:*")
    return socket


def test_imagezmq_by_request_feeds_a_raw_and_a_converted_stream_and_is_answered_even_when_refused(start, cleanup):
    sender = cleanup.enter_context(imagezmq.ImageSender(start(socket="rep", bind="*", format="imagezmq")))
    bgr = ORANGE[..., ::-1].copy()
    jpeg = cv2.imencode(".jpg", bgr)[1]
    assert sender.send_image("porch", bgr) == b"OK"
    assert b'JPEG from "yard"' in sender.send_jpg("yard", jpeg[:-40])
    assert b"float32" in sender.send_image("porch", bgr.astype("float32")[:5, :, 0])
    assert sender.send_jpg("yard", jpeg) == b"OK"
    raw, ready = (rb.Consumer("robot", name, 2).get(PATIENCE) for name in STREAMS)
    assert raw.sources == ready.sources == ["porch", "yard"] and np.array_equal(raw.tensor[0], bgr)
    assert ready.tensor[:, :, 0, 0].flatten().tolist() == pytest.approx([255, 102, 0] * 2, abs=2)
    assert stream_status()["refused"] == 2


def test_imagezmq_by_publishing(start, cleanup):
    sender = cleanup.enter_context(imagezmq.ImageSender("tcp://127.0.0.1:*", REQ_REP=False))
    start(connect=sender.zmq_socket.last_endpoint.decode(), format="imagezmq")
    wait_until(lambda: sender.send_image("porch", FRAME) or stream_status()["frames"])
    assert np.array_equal(rb.Consumer("robot", "raw").get(PATIENCE).tensor[0], FRAME)


SEND = {
    "send_array": lambda socket: (
        socket.send_json({"dtype": str(FRAME.dtype), "shape": FRAME.shape}, zmq.SNDMORE),
        socket.send(FRAME),
    ),
    "msgpack-numpy": lambda socket: socket.send(msgpack_numpy.packb(FRAME)),
    "image": lambda socket: socket.send(encoded(FRAME, "PNG")),
    "raw": lambda socket: socket.send(FRAME),
}


@pytest.mark.parametrize("kind", SEND)
def test_each_format_with_topics_and_past_junk_and_pickles(start, publisher, kind):
    start({"raw": STREAMS["raw"]}, connect=publisher.last_endpoint.decode(), format=kind, topics="cam")
    publisher.recv()
    for topic in (b"cam/front", b"lidar", b"cam/rear"):
        publisher.send(topic, zmq.SNDMORE)
        SEND[kind](publisher)
        publisher.send_multipart([b"cam", b"junk", b"junk"][: 3 if kind == "send_array" else 2])
    publisher.send(b"cam", zmq.SNDMORE)
    publisher.send_pyobj(FRAME)
    batch = rb.Consumer("robot", "raw", 2).get(PATIENCE)
    assert batch.sources == ["cam/front", "cam/rear"] and np.array_equal(batch.tensor, [FRAME, FRAME])
    wait_until(lambda: stream_status()["refused"] == 4)
    assert "a pickle came" in stream_status()["last_refusal"] and "send_array" in stream_status()["last_refusal"]


def test_subscribe_takes_ringbatchs_own_format_and_outlasts_its_publisher(serve, publisher):
    endpoint = publisher.last_endpoint.decode()
    serve("--stream", "cam:int8[]", "--subscribe", endpoint)
    with rb.Consumer("robot", "cam") as consumer:
        for value in (1, 2):
            while publisher.recv() != b"\x01":
                pass
            publisher.send_multipart([b"cam", msgpack.packb({"shape": [], "dtype": "int8"}), bytes([value])])
            assert consumer.get(PATIENCE).tensor.tolist() == [value]
            publisher.close()
            publisher = publisher.context.socket(zmq.XPUB)
            publisher.linger, publisher.rcvtimeo = 0, PATIENCE * 1000
            wait_until(lambda publisher=publisher: bound(publisher, endpoint))
    publisher.close()


def bound(socket, endpoint):
    try:
        return socket.bind(endpoint)
    except zmq.ZMQError:
        return None


def test_a_topic_may_share_its_part_with_ragged_bytes(start, publisher):
    start({"raw": "int16[<=9,2]"}, connect=publisher.last_endpoint.decode(), format="raw", topics=["scan "])
    publisher.recv()
    publisher.send(b"scan " + np.int16([1, 2, 3, 4]).tobytes())
    batch = rb.Consumer("robot", "raw").get(PATIENCE)
    assert batch.tensor.values.tolist() == [[1, 2], [3, 4]] and batch.sources == ["scan"]


def test_an_array_of_objects_and_an_image_of_absurd_size_are_refused_unread(start, publisher):
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    png = encoded(FRAME, "PNG")
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    config = [
        {"connect": publisher.last_endpoint.decode(), "format": kind, "topics": kind}
        for kind in ("image", "msgpack-numpy")
    ]
    with rb.Server({"streams": {"raw": STREAMS["raw"]}, "device": "cpu", "inputs": config}):
        publisher.recv(), publisher.recv()
        for count, (topic, payload, cause) in enumerate(
            [(b"image", huge, "9000x9000"), (b"msgpack-numpy", msgpack_numpy.packb(np.array([{}])), "a pickle came")], 1
        ):
            publisher.send_multipart([topic, payload])
            wait_until(lambda count=count: stream_status()["refused"] == count)
            assert cause in stream_status()["last_refusal"]


def test_a_full_ring_makes_the_sender_wait_and_the_daemon_still_stops(start, cleanup):
    streams = {"raw": {"spec": "uint8[100000]", "overflow": "block", "capacity": 2}}
    endpoint = start(streams, socket="rep", bind="*", format="raw")
    sender = cleanup.enter_context(cleanup.enter_context(zmq.Context()).socket(zmq.REQ))
    sender.linger = 0
    sender.connect(endpoint)
    for _ in range(5):
        sender.send(bytes(100000))
        assert sender.poll(PATIENCE * 1000) and sender.recv() == b"OK"
    sender.send(bytes(100000))
    assert not sender.poll(100) and stream_status()["frames"] == 2


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"format": "image"}, "input 1: it needs one of bind and connect"),
        ({"bind": "*", "format": "json"}, 'format must be "ringbatch" or "lerobot" or "imagezmq"'),
        ({"bind": "*", "format": "image", "streams": ["cam"]}, r"streams must list some of \['raw', 'ready'\]"),
        ({"bind": "*", "format": "raw", "streams": ["ready"]}, "raw bytes need a spec"),
        ({"bind": "*", "socket": "rep", "topics": "a"}, "only for"),
    ],
)
def test_a_mistake_in_an_input_is_named(start, table, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        start(**table)
