import json
import os
import shlex
import signal

import numpy as np
import pytest

import ringbatch as rb
from ringbatch.runtime import compiled
from tests.support.helpers import COMMAND, PATIENCE, run, sensor_file, slow


@pytest.fixture
def clip(tmp_path):
    """Half a second of orange, at 20 frames a second."""
    av = pytest.importorskip("av")
    path = tmp_path / "a [red]: clip.AVI"
    with path.open("wb") as file, av.open(file, "w", format="avi") as container:
        stream = container.add_stream("ffv1", rate=20, width=64, height=48, pix_fmt="bgr0")
        frame = np.full((48, 64, 3), (255, 102, 0), np.uint8)
        for _ in range(11):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_serve_says_what_it_has_and_stops_cleanly(serve, socket_folder, stop):
    daemon = serve("--stream", "cam:uint8[3,256,224]", "--stream", "l:p=float32[n<=9,3];c=int64[n<=9]", "--listen", "*")
    assert daemon.banner[0] == "stream cam: uint8[3,256,224], capacity 128 + hold 128, 66.1 MB on cpu, overwrite"
    assert daemon.banner[2].startswith("listen tcp://127.0.0.1:")
    with rb.Consumer("robot", "cam"), rb.Producer("robot", "cam"):
        daemon.send_signal(stop)
        assert daemon.wait(PATIENCE) == 0
    warned = daemon.stderr.read()
    assert "C modules were not built" in warned if compiled.MISSING else not warned
    assert not list(socket_folder.glob("*.sock"))


def test_status_counts_frames_and_shows_hostile_names_as_text(serve, tmp_path):
    (tmp_path / "robot.toml").write_text('name = "arm"\n[streams.cam]\nspec = "int64[]"')
    serve(tmp_path / "robot.toml")
    with rb.Producer("arm", "cam", source="[b]\x1b[2J") as producer, rb.Consumer("arm", "cam", 2) as consumer:
        producer.extend([1, 2, 3])
        producer.flush()
        batch = consumer.get()
        stream, table = json.loads(run("status", "arm", "--json").stdout)["streams"]["cam"], run("status", "arm").stdout
    assert (stream["frames"], stream["held"], stream["consumers"][0]["behind"]) == (3, len(batch), 1)
    assert "int64[]" in table and r"[b]\x1b[2J" in table and "\x1b" not in table


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve"], "give a config file"),
        (["serve", "absent.toml"], "absent.toml: No such file"),
        (["serve", "--stream", "uint8[3]"], "NAME:SPEC"),
        (["serve", "--stream", "a:uint8[3,4096,4096]", "--capacity", "999999", "--device", "cpu"], "Lower capacity"),
        (["status", "nobody"], 'there is no daemon "nobody"'),
        (["publish", "robot", "cam", "absent.mp4"], 'can\'t read "absent.mp4"'),
        (["publish", "robot", "cam", __file__], "as a video"),
        (["publish", "robot", "cam", "x", "--rate", "fast"], "rate must be"),
        (["bench", "--shape", "3,oops"], "sizes of 1 or more"),
    ],
)
def test_a_mistake_gets_one_line_and_no_traceback(arguments, cause):
    result = run(*arguments)
    assert result.returncode == 1 and cause in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("spec", "pixel"),
    [
        ("uint8[3,8,6]", [255, 102, 0]),
        ("uint8[8,6,3]", [255, 102, 0]),
        ("float32[3,8,6]", [1, 0.4, 0]),
        ("uint8[8,6]", [136]),
    ],
)
def test_publish_fits_the_stream_and_keeps_the_recorded_pace(serve, clip, spec, pixel):
    serve("--stream", f"cam:{spec}")
    assert "published 11 frames" in run("publish", "robot", "cam", clip, "--end").stdout
    (batch,) = rb.Consumer("robot", "cam", 32)
    first = batch.tensor[0].movedim(0, -1) if spec.endswith("[3,8,6]") else batch.tensor[0]
    assert first[0, 0].reshape(-1).tolist() == pytest.approx(pixel, rel=0.02) and batch.sources == [clip.name] * 11
    assert batch.stamps[-1] == 500_000_000 and batch.arrivals[-1] - batch.arrivals[0] > 0.3e9


@pytest.mark.parametrize(
    ("name", "size", "count", "mean"),
    [("cup.mp4", "480,640", 217, [184.3, 176.8, 166.5]), ("vtest.avi", "576,768", 795, [120.7, 125.6, 89.2])],
)
@pytest.mark.slow
def test_real_videos_arrive_whole_over_zeromq(serve, launch, name, size, count, mean):
    video = sensor_file(f"video/{name}")
    daemon = serve("--stream", f"cam:uint8[3,{size}]", "--overflow", "block", "--capacity", "32", "--listen", "*")
    publisher = launch(*COMMAND, "publish", daemon.banner[-1].split()[1], "cam", video, "--rate", "max", "--end")
    with rb.Consumer("robot", "cam", 16) as consumer:
        assert consumer.get(PATIENCE).tensor[0].double().mean((1, 2)).tolist() == pytest.approx(mean, abs=0.1)
        assert 16 + sum(len(batch) for batch in consumer) == count
    assert publisher.wait(PATIENCE) == 0


@pytest.mark.slow
def test_demo_needs_no_file_and_ends_by_itself():
    result = run("demo", "--seconds", "0.3")
    assert result.returncode == 0 and "ok: all" in result.stdout, result.stderr


def test_demo_checks_every_frame_of_a_file(clip):
    assert "ok: all 11 frames" in run("demo", clip, "--rate", "max").stdout


@pytest.mark.slow
def test_bench_reports_every_way_and_draws_them(tmp_path):
    pytest.importorskip("matplotlib")
    options = ["--shape", "3x8x8", "--batch-size", "4", "--producers", "2", "--consumers", "2", "--device", "cpu"]
    result = run(
        "bench", *options, "--seconds=0.05", "--rounds=1", "--rate=500", "--json", "--plot", tmp_path / "a.png"
    )
    report = json.loads(result.stdout)
    assert len(report["ways"]) == 10 and (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    lane, copy = (report["ways"][name] for name in ("ringbatch lane", "memory copy"))
    assert 0 < lane["latency_p50_ms"] <= lane["latency_p99_ms"] and lane["cpu_us_per_frame"] > 0
    rates = [way["frames_per_second"]["median"] for way in (lane, copy)]
    assert report["ratios"]["ringbatch lane"]["memory copy"]["median"] == pytest.approx(rates[0] / rates[1])


@pytest.mark.parametrize("topic", ["/lidar", *slow("/png", "/depth", "/imu")])
def test_a_new_user_starts_from_the_data(serve, tmp_path, topic):
    bag = pytest.importorskip("tests.support.bags").write_bag(tmp_path, "mcap")
    assert "ok: all 1 frames" in run("demo", bag, "--topic", topic).stdout
    (config := tmp_path / "robot.toml").write_text(run("init", bag, "--topic", topic).stdout)
    serve(config)
    (advice,) = [line for line in config.read_text().splitlines() if "ringbatch publish" in line]
    assert "published 1 frames" in run(*shlex.split(advice)[2:]).stdout


def test_publish_reports_a_broken_file_sends_the_rest_and_fails(serve, clip, tmp_path):
    serve("--stream", "cam:uint8[3,8,8]")
    (tmp_path / "bad.jpg").write_bytes(b"\xff\xd8\xff")
    result = run("publish", "robot", "cam", tmp_path / "bad.jpg", tmp_path / "absent.png", clip, "--rate", "max")
    assert result.returncode == 1 and "bad.jpg" in result.stderr and "absent.png" in result.stderr
    assert rb.status("robot")["streams"]["cam"]["frames"] == 11


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("status {}", 'a daemon name is a word such as "robot", not a URL'),
        ("record robot {} run.mcap", 'there is no stream "http://admin:***@127.0.0.1'),
        ("replay robot {}", "can't read http://admin:***@127.0.0.1"),
        ("serve --stream={}", "--stream takes NAME:SPEC"),
        ("serve --stream s:int8[] --subscribe {}", "a URL is not an endpoint"),
    ],
)
def test_a_url_in_the_wrong_place_is_refused_without_its_password(words, said):
    with rb.Server({"streams": {"s": "int8[]"}, "device": "cpu", "metrics": "*"}) as server:
        url = server.metrics.replace("//", "//admin:made-up@") + "/long" * 20
        result = run(*words.format(url).split())
        with pytest.raises(rb.ConfigError, match="not a URL or an endpoint") as refusal:
            rb.status(url)
    assert result.returncode == 1 and said in result.stderr and "made-up" not in result.stderr + str(refusal.value)


def test_ctrl_c_while_the_command_loads_ends_it_quietly(tmp_path):
    (tmp_path / "typer.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    done = run("serve", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, done.stderr) == (130, "")
