import json
import shutil
from pathlib import Path

import pytest

import ringbatch as rb
from ringbatch.daemon.config import Config
from ringbatch.protocol import keys

CLEAN = """name = "robot"
listen = 5555
overflow = "block"

[streams.cam]
spec = "uint8[3,256,224]"
capacity = 64

[streams.lidar]
spec = { points = "float32[n<=9,3]", labels = "int64[n<=9]" }
overflow = "overwrite"
pull = ["localhost:5556"]
"""


def load(tmp_path, data, flags=None):
    path = tmp_path / "robot.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return Config.load(path, flags or {})


def test_streams_inherit_top_level_settings_and_endpoints_default_to_loopback(tmp_path):
    config = load(tmp_path, CLEAN)
    assert [(s.capacity, s.hold, s.overflow) for s in config.streams.values()] == [
        (64, 64, "block"),
        (128, 128, "overwrite"),
    ]
    assert config.listen == ["tcp://127.0.0.1:5555"] and config.pull == [("tcp://127.0.0.1:5556", ["lidar"])]


def test_flags_win_over_the_file(tmp_path):
    config = load(tmp_path, CLEAN, {"capacity": 8, "streams": {"imu": "float32[6]"}})
    assert {name: stream.capacity for name, stream in config.streams.items()} == {"cam": 8, "lidar": 8, "imu": 8}


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("= 64", '= "64"'),
        "\n\n" + CLEAN.replace("\n", "  \n\n\t"),
        CLEAN.replace("block", "Block").replace("capacity", "Capacity").replace("uint8[3,", "UINT8[3, "),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (CLEAN.replace("capacity", "capactiy"), r'robot.toml: stream "cam": "capactiy" is not a key.*capacity'),
        (CLEAN.replace("= 64", '= "many"'), "capacity must be a whole number"),
        (CLEAN.replace("5556", "5555"), "named twice"),
        (CLEAN.replace("5555", '"udp://x"'), "listen: .* is not an endpoint"),
        (CLEAN.replace('"robot"', '"../x"'), "a daemon name is"),
        (CLEAN.replace('"robot"', "robot"), "not valid TOML.*line 1"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("[streams.cam]\n", "has no spec"),
        ("[[streams]]\nspec = 'uint8[1]'", r"\[streams.cam\]"),
        ("", "there is no stream"),
        (CLEAN + "[[cameras.door]]\nurl = 'door.mp4'", r'"door" in cameras is a list. Write \[cameras.NAME\]'),
        (CLEAN.replace("= 64", "= 6.4"), "capacity must be a whole number .* not 6.4"),
        (CLEAN + "history_bytes = 1000", 'stream "lidar": history_bytes only limits a history'),
        (CLEAN + "history = 5\nhistory_bytes = '1,5 GB'", 'history_bytes takes a size such as .* not "1,5 GB"'),
    ],
)
def test_a_mistake_is_named(tmp_path, broken, cause):
    with pytest.raises(rb.ConfigError, match=cause):
        load(tmp_path, broken)


@pytest.mark.parametrize(
    ("typed", "size"),
    [("1e9", 10**9), ('"1000"', 1000), ('"256 MB"', 256_000_000), ('"4.1gb"', 4_100_000_000), ('"2GiB"', 2 << 30)],
)
def test_the_size_of_a_history_may_have_a_unit(tmp_path, typed, size):
    assert load(tmp_path, f"{CLEAN}history = 5\nhistory_bytes = {typed}").streams["lidar"].history_bytes == size


def test_a_history_without_end_leaves_the_status_valid_json():
    with rb.Server({"streams": {"s": "int8[]"}, "device": "cpu", "history": float("inf")}):
        assert '"seconds": 1000000000.0' in json.dumps(rb.status("robot"), allow_nan=False)


def test_a_date_in_a_cameras_info_becomes_text(tmp_path):
    camera = "[cameras.door]\nurl = 'door.mp4'\nstreams = 'cam'\ninfo = { calibrated = 2024-05-06, D = [0.5] }"
    info = load(tmp_path, CLEAN + camera).cameras["door"].table()["info"]
    assert info == {"calibrated": "2024-05-06", "D": [0.5]}


def test_a_config_with_every_key_of_the_first_release_still_loads(tmp_path):
    for name in ("robot", "cameras/front"):
        keys.generate(tmp_path / name)
    config = Config.load(shutil.copy(Path(__file__).with_name("version_1.toml"), tmp_path))
    cam, lidar = config.streams.values()
    assert (config.name, config.listen, config.metrics) == ("rover", ["tcp://*:5555"], "tcp://127.0.0.1:9100")
    assert config.pull == [("tcp://127.0.0.1:5556", ["cam", "lidar"]), ("ipc:///tmp/lidar", ["lidar"])]
    assert (cam.capacity, cam.hold, cam.device, cam.overflow, cam.spec.recipes[0].fill) == (
        64,
        32,
        "cpu",
        "overwrite",
        114,
    )
    assert (lidar.capacity, lidar.overflow, lidar.consumers, lidar.consumer_timeout) == (8, "block", 2, 2.5)
    assert (len(config.access.allowed), config.access.gid) == (1, 4321)
    assert [(given.format, given.binds, bool(given.curve)) for given in config.inputs] == [
        ("raw", False, True),
        ("imagezmq", True, False),
    ]


@pytest.mark.parametrize("key", ["from", "capacity", "overflow", "device", "history", "convert", "spec", "pull"])
def test_a_url_under_the_wrong_key_is_refused_without_its_password(key):
    with pytest.raises(rb.ConfigError) as refusal:
        Config.load({"streams": {"cam": {"spec": "uint8[3,4,4]", key: "rtsp://admin:hunter2@192.0.2.1/a"}}})
    assert "hunter2" not in str(refusal.value)


def test_the_largest_image_can_be_given_with_a_unit():
    config = Config.load({"streams": {"cam": {"spec": "uint8[3,4,4]", "convert": {"max_bytes": "6.3 MB"}}}})
    assert config.streams["cam"].spec.recipes[0].max_bytes == 6_300_000
