"""The bridge, as a checkout runs it. Run by test_ros.py, in a network of its own."""

import os
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, Imu, Range

import ringbatch as rb
from producers.ros2_bridge import Bridge
from ros.ringbatch_ros.listener import LossCounter
from ros.ringbatch_ros.losses import Losses
from ros.ringbatch_ros.packets import encoding_of
from ros.ringbatch_ros.parameters import RouteSettings, read
from ros.ringbatch_ros.sender import Sender, Waiting
from tests.ros.messages import PIXELS, STAMP, camera_info, cloud, encoded, image, imu, packet, scan
from tests.ros.robot import BRIDGE, stalled
from tests.support import video
from tests.support.helpers import PATIENCE, wait_until

DEPTHS = np.tile(np.uint16([1000, 5000]), (4, 4))
PUBLISHER = """import rclpy; from tests.ros.messages import Image, image
rclpy.init(); node = rclpy.create_node("camera"); publisher = node.create_publisher(Image, "/cam", 5)
node.create_timer(0.1, lambda: publisher.publish(image())); rclpy.spin(node)"""
DISCOVERY_SERVER = """<profiles xmlns="http://www.eprosima.com"><participant profile_name="s" is_default_profile="true">
<rtps><builtin><discovery_config><discoveryProtocol>SERVER</discoveryProtocol></discovery_config>
<metatrafficUnicastLocatorList><locator><udpv4><address>127.0.0.1</address><port>11811</port></udpv4></locator>
</metatrafficUnicastLocatorList></builtin></rtps></participant></profiles>"""


@pytest.fixture
def start(launch, cleanup):
    """Starts a daemon and the bridge. Each stream gets the topic of its own name, unless `topics` is given."""

    def start(streams, *arguments, topics=None, **config):
        cleanup.enter_context(rb.Server({"streams": streams, "device": "cpu", **config}))
        bridge = launch(*BRIDGE, "-p", f"topics:={topics or [f'/{name}:{name}' for name in streams]}", *arguments)
        return bridge, {name: cleanup.enter_context(rb.Consumer("robot", name, copy=True)) for name in streams}

    return start


def test_each_kind_of_message_arrives_with_its_stamp_and_a_bad_one_costs_only_itself(ros, start):
    samples = {
        "raw": (image(), "uint8[3,48,64]", PIXELS.transpose(2, 0, 1)),
        "png": (packet(encoded(PIXELS), "png"), "uint8[48,64,3]", PIXELS),
        "points": (cloud(), "float32[<=9,2]", [[3, 9], [6, 8]]),
        "scan": (scan(), "float32[<=9,2]", [[2, 0], [0, 3]]),
        "imu": (imu(), "float32[10]", [0, 0, 0, 1, 0.5, 0, 0, 0, 0, 9.75]),
    }
    topics = [f"/{name}:{name}" + ":z,intensity" * (name == "points") for name in samples]
    bridge, consumers = start({name: spec for name, (_, spec, _) in samples.items()}, topics=topics)
    drivers = ros.drivers({f"/{name}": type(message) for name, (message, _, _) in samples.items()})
    drivers["/raw"].publish(image(encoding="cmyk8"))
    for name, (message, _, expected) in samples.items():
        drivers[f"/{name}"].publish(message)
        batch = consumers[name].get(PATIENCE)
        assert np.allclose(batch.tensor[0], expected, rtol=0, atol=1e-6)
        assert (batch.sources, batch.stamps.tolist(), batch.meta) == ([f"/{name}"], [STAMP], [{"frame_id": "base"}])
    report = ros.report("/raw", lambda report: report["sent"])
    assert (report["level"], report["received"], report["refused"]) == ("WARN", 2, 1) and "cmyk8" in report["message"]
    assert ros.report("/imu", lambda report: report["sent"])["level"] == "OK"
    bridge.send_signal(signal.SIGTERM)
    assert bridge.wait(PATIENCE) == 0
    assert '/raw has lost 1 messages: can\'t use this Image: its encoding is "cmyk8"' in bridge.stderr.read()


def test_depth_is_never_blended(ros, start):
    messages = {
        "millimetres": image(DEPTHS, encoding="16UC1"),
        "floats": image(DEPTHS.astype(np.float32), encoding="32FC1"),
        "png": packet(encoded(DEPTHS), "png"),
        "transport": packet(bytes(12) + encoded(DEPTHS), "16UC1; compressedDepth png"),
    }
    default = {"color": "grey", "resize": "stretch", "max_bytes": 1024}
    recipes = {"nearest": default | {"interpolation": "nearest"}, "default": default}
    streams = {name: {"spec": "float32[1,2,4]", "convert": recipe} for name, recipe in recipes.items()}
    topics = [f"/{name}:{stream}" for name in messages for stream in ("nearest", "plain", "default")]
    _, consumers = start(streams | {"plain": "float32[1,2,4]"}, topics=topics)
    drivers = ros.drivers({f"/{name}": type(message) for name, message in messages.items()})
    for name, message in messages.items():
        drivers[f"/{name}"].publish(message)
        for stream in ("nearest", "plain") if name == "floats" else consumers:
            assert set(consumers[stream].get(PATIENCE).tensor.unique().tolist()) <= {1000, 5000}
    report = ros.report("/floats", lambda report: report["refused"])  # A topic's last report is of its last stream.
    assert report["level"] == "ERROR" and 'interpolation = "nearest"' in report["message"]
    assert rb.status("robot")["streams"]["default"]["frames"] == 3


def test_compressed_images_give_the_same_frames_whichever_side_decodes_them(ros, start):
    pixels, convert = video.picture(7), {"resize": "stretch", "color": "bgr"}
    pixels[:, :40] = 200, 100, 0
    messages = [
        ("jpeg", packet(video.still(pixels, "jpeg"), "rgb8; jpeg compressed bgr8")),
        ("png", packet(encoded(pixels), "bgr8; png compressed bgr8")),
        ("png", packet(encoded(pixels[..., 0]), "mono8; png compressed ")),
        (None, packet(encoded(pixels), "rgb8; png compressed rgb8")),
        (None, packet(encoded(pixels[..., 0]), "bayer_rggb8; png compressed ")),
    ]
    streams, endpoint = {"cam": {"spec": "uint8[3,96,160]", "convert": convert}}, "tcp://127.0.0.1:5555"
    _, consumers = start(streams, "-p", f"daemon:={endpoint}", listen=endpoint)
    camera, ring = ros.driver(CompressedImage, "/cam"), rb.Ring("uint8[3,96,160]", convert=convert, device="cpu")
    camera.publish(packet(b"\xff\xd8\xff not a picture", "jpeg"))
    for encoding, message in messages:
        assert encoding_of(message, ring.spec) == encoding
        camera.publish(message)
        ring.push(rb.from_ros(message, ring.spec).frame)
        batch, expected = consumers["cam"].get(PATIENCE), ring.consumer(latest=True, copy=True).get().tensor
        assert batch.stamps.tolist() == [STAMP] and batch.meta[0]["frame_id"] == "base"
        assert (batch.tensor.float() - expected).abs().mean() < (6 if encoding == "jpeg" else 0.01)
    assert ros.report("/cam", lambda report: report["dropped_by_daemon"])["dropped_by_daemon"] == 1


def test_video_that_lost_a_packet_goes_on_at_the_next_key_frame(ros, start, monkeypatch):
    monkeypatch.setenv("FASTDDS_BUILTIN_TRANSPORTS", "DEFAULT")
    bridge, consumers = start({"cam": {"spec": video.SPEC, "convert": video.CONVERT}})
    camera, clip = ros.driver(CompressedImage, "/cam"), dict(video.clip("h265"))

    def passes(number):
        camera.publish(packet(clip[number], "h265", STAMP + number))
        batch = consumers["cam"].get(PATIENCE)
        return batch.stamps.tolist() == [STAMP + number] and video.is_whole(batch.tensor[0])

    assert all(map(passes, range(3)))
    with stalled(bridge):
        camera.publish(packet(clip[3] + bytes(1 << 20), "h265"))  # Too large for the default buffers.
        for number in range(4, 10):
            camera.publish(packet(clip[number], "h265"))
    assert all(map(passes, range(10, 14)))
    report = ros.report("/cam", lambda report: report["sent"] >= 7)
    assert (report["sent"], report["lost_in_middleware"], report["refused"]) == (7, 1, 6)


def test_calibration_reaches_batches_whether_latched_or_repeated_and_may_change(ros, start):
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    ros.create_publisher(CameraInfo, "/front/camera_info", latched).publish(camera_info(500))
    topics = ["/front/image_raw/compressed:cam", "/rear/image_raw:cam"]
    _, consumers = start({"cam": "uint8[48,64,3]"}, "-r", "/rear/camera_info:=/elsewhere", topics=topics)
    front, rear = packet(encoded(PIXELS), "png"), image()
    drivers = ros.drivers({"/front/image_raw/compressed": type(front), "/rear/image_raw": Image})

    def info_of(topic, message):
        drivers[topic].publish(message)
        return consumers["cam"].get(PATIENCE).info[0]

    info = wait_until(lambda: info_of("/front/image_raw/compressed", front))
    assert (info["K"], info["D"][0], info["width"]) == ([500, 0, 32, 0, 500, 24, 0, 0, 1], 0.25, 64)
    assert info_of("/rear/image_raw", rear) == {}
    repeated = ros.create_publisher(CameraInfo, "/elsewhere", qos_profile_sensor_data)
    for focal, calibrated in (600, "true"), (0, "false"), (700, "true"):  # ROS marks no calibration with a focal of 0.

        def arrived(focal=focal):
            repeated.publish(camera_info(focal))
            return info_of("/rear/image_raw", rear).get("K", [None])[0] == focal

        wait_until(arrived)
        assert ros.report("/rear/image_raw", lambda report, expected=calibrated: report["calibrated"] == expected)
    assert info_of("/front/image_raw/compressed", front) == info


def test_reliability_follows_the_publishers_unless_it_is_set(ros, start):
    early = ros.create_publisher(Imu, "/auto", 10)
    for _ in range(5):
        early.publish(imu())
    streams = dict.fromkeys(["auto", "forced", "relaxed", "other", "absent"], "float32[10]")
    overrides = {"forced": "reliable", "relaxed": "best_effort"}
    flags = [f"qos_overrides./{name}.subscription.reliability:={value}" for name, value in overrides.items()]
    _, consumers = start(streams, "-p", flags[0], "-p", flags[1], "-p", "use_sim_time:=true")
    ros.create_publisher(Imu, "/forced", qos_profile_sensor_data)
    ros.create_publisher(Range, "/other", 10)
    ros.driver(Imu, "/relaxed", 10)
    ros.report("/relaxed", lambda report: report["reliability"] == "best_effort")
    ros.report("/auto", lambda report: report["reliability"] == "reliable")
    ros.report("/forced", lambda report: report["level"] == "ERROR" and "is best effort" in report["message"])
    ros.report("/other", lambda report: report["level"] == "ERROR" and "sensor_msgs/msg/Range" in report["message"])
    assert ros.report("/absent")["message"] == "nothing publishes this topic."
    for n, publisher in enumerate([early, ros.driver(Imu, "/auto")]):
        publisher.publish(imu(STAMP + n))
        assert consumers["auto"].get(PATIENCE).stamps.tolist() == [STAMP + n]
    report = ros.report("/auto", lambda report: report["sent"] == 2)
    assert (report["reliability"], report["publishers"], report["level"]) == ("best_effort", 2, "OK")


def test_a_full_stream_holds_up_no_other_and_every_message_is_accounted_for(ros, start):
    streams = {"full": {"spec": "float32[10]", "capacity": 2, "overflow": "block"}, "free": "float32[10]"}
    bridge, consumers = start(streams, "-p", "reliable:=true", "-p", "qos_overrides./full.subscription.depth:=2")
    drivers = ros.drivers({"/full": Imu, "/free": Imu}, 100)
    published = 0

    def both_are_published_until_one_overflows():
        nonlocal published
        for _ in range(50):
            for publisher in drivers.values():
                publisher.publish(imu(STAMP + published))
            assert consumers["free"].get(PATIENCE).stamps.tolist() == [STAMP + published]
            published += 1
        return ros.report("/full")["lost_in_queue"]

    wait_until(both_are_published_until_one_overflows)
    with stalled(bridge):  # The middleware's own queue may overflow too, which raises no event.
        for _ in range(10):
            drivers["/full"].publish(imu())
    parts = "sent", "undelivered", "lost_in_queue", "lost_in_middleware"
    report = ros.report("/full", lambda report: sum(map(report.get, parts)) == published + 10)
    assert report["undelivered"] and ros.report("/free")["level"] == "OK"


def test_a_loss_that_both_an_event_and_a_gap_show_is_counted_once():
    counter = LossCounter((told := []).append)
    for publisher, number in [(b"a", 70), (b"b", 1), (b"a", 71), (b"b", 2)]:
        counter.number(publisher, number)
    assert not told
    counter.event(2)
    counter.number(b"a", 74)
    counter.number(b"b", 6)
    assert told == [2, 3]


def test_the_bridge_outlasts_its_daemon_and_fits_frames_to_the_next(ros, launch):
    launch(*BRIDGE, "-p", "topics:=['/cam:cam']")
    camera = ros.driver(Image, "/cam")
    camera.publish(image())
    assert ros.report("/cam", lambda report: report["undelivered"] == 1)["level"] == "ERROR"
    for spec, expected in {"uint8[48,64,3]": PIXELS, "uint8[3,48,64]": PIXELS.transpose(2, 0, 1)}.items():
        with rb.Server({"streams": {"cam": spec}, "device": "cpu"}):
            wait_until(lambda: camera.publish(image()) or rb.status("robot")["streams"]["cam"]["frames"])
            assert np.array_equal(rb.peek("robot", "cam").tensor[0], expected)


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ({"topics": None}, "there are no topics"),
        ({"topics": "/a:cam"}, "topics must be a list"),
        ({"topics": ["/a b:cam"]}, "'/a b' is not a topic's name"),
        ({"reliable": "yes"}, "reliable must be true or false"),
        ({"qos_overrides./a.subscription.reliability": "often"}, "one of reliable, best_effort, best_available"),
        ({"qos_overrides./a.subscription.depth": 0}, "from 1 to 100000, not 0"),
    ],
)
def test_a_mistake_in_a_parameter_is_named(ros, parameters, complaint):
    given = {"topics": ["/a:cam"]} | parameters
    with pytest.raises(rb.ConfigError, match=complaint):
        Bridge(parameter_overrides=[Parameter(name, value=value) for name, value in given.items() if value is not None])


def test_a_topic_that_is_listed_twice_is_sent_once_and_a_mistyped_parameter_is_named(ros, capfd):
    given = {"topics": ["/a:cam", " /a : cam", "/a:other"], "deamon": "desk"}
    node = Node("reader", parameter_overrides=[Parameter(name, value=value) for name, value in given.items()])
    assert [(route.topic, route.stream) for route in read(node)] == [("/a", "cam"), ("/a", "other")]
    assert "have no effect: ['deamon']" in "".join(capfd.readouterr())
    node.destroy_node()


def test_the_program_ends_with_the_mistake(launch):
    bridge = launch(*BRIDGE, "-p", "topics:=['/raw']")
    assert "error: each of topics is TOPIC:STREAM" in bridge.communicate(timeout=PATIENCE)[1] and bridge.returncode == 1


def test_the_bridge_finds_its_topics_through_a_discovery_server(start, launch, monkeypatch, tmp_path):
    (profile := tmp_path / "server.xml").write_text(DISCOVERY_SERVER)
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "SYSTEM_DEFAULT")  # Else ROS replaces the settings below.
    serving = "import rclpy; rclpy.init(); rclpy.spin(rclpy.create_node('server'))"
    launch(sys.executable, "-c", serving, env=os.environ | {"FASTDDS_DEFAULT_PROFILES_FILE": str(profile)})
    monkeypatch.setenv("ROS_DISCOVERY_SERVER", "127.0.0.1:11811")
    monkeypatch.setenv("ROS_SUPER_CLIENT", "False")
    _, consumers = start({"cam": "uint8[3,48,64]"})
    launch(sys.executable, "-c", PUBLISHER)
    assert consumers["cam"].get(PATIENCE).stamps.tolist() == [STAMP]


def test_ffmpeg_packets_and_livox_clouds_are_sent_on(cleanup):
    """ROS's own packages for these are not at hand, so classes of the same names and fields stand in."""
    cleanup.enter_context(
        rb.Server(
            {"streams": {"cam": video.SPEC.replace("48,80", "96,160"), "lidar": "float32[<=9,4]"}, "device": "cpu"}
        )
    )
    header, point = image().header, SimpleNamespace(x=1, y=2, z=3, reflectivity=4, tag=0, line=0, offset_time=0)
    packets = [{"encoding": "libx264", "data": data} for _, data in video.clip("h264")]
    for stream, kind, messages in ("cam", "FFMPEGPacket", packets), ("lidar", "CustomMsg", [{"points": [point]}]):
        sender = Sender(RouteSettings("/s", "/s", stream, None, None, None, "robot", None, None), Losses("/s", print))
        for position, values in enumerate(messages):
            sender.put(Waiting(type(kind, (), values | {"header": header})(), None, position), 30)
        sender.finish()
        sender.close(PATIENCE)
    assert list(map(video.number_of, rb.peek("robot", "cam", 20).tensor)) == list(range(20))
    assert rb.peek("robot", "lidar").tensor[0].tolist() == [[1, 2, 3, 4]]
