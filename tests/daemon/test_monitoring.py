import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import ringbatch as rb
from tests.support.helpers import COMMAND, PATIENCE, ROOT, free_port, freeze, run, wait_until

NASTY = 'a"\\\n} 1\x1b[2J[red]\u202e'
FETCH = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@pytest.fixture
def busy(cleanup):
    """A ring that has had 10 frames from a source with a nasty name, and a consumer that has read 2 and missed 6."""
    server = cleanup.enter_context(
        rb.Server({"streams": {"s": "int64[]"}, "device": "cpu", "capacity": 4, "metrics": "*"})
    )
    consumer = cleanup.enter_context(rb.Consumer("robot", "s", 2, copy=True))
    producer = cleanup.enter_context(rb.Producer("robot", "s", source=NASTY))
    producer.extend(list(range(10)), stamps=[time.time_ns() - 100 * 10**9] * 10, timeout=PATIENCE)
    producer.flush(PATIENCE)
    consumer.get(PATIENCE)
    with pytest.raises(rb.ConfigError):
        rb.Consumer("robot", "s", 99)
    return server


def test_metrics_give_the_counts_and_keep_names_as_text(busy):
    families = text_string_to_metric_families(FETCH(busy.metrics).read().decode())
    samples = {sample.name.removeprefix("ringbatch_"): sample for family in families for sample in family.samples}
    expected = {"stream_frames_total": 10, "stream_missed_frames_total": 6, "stream_unread_frames": 2}
    expected |= {"consumer_frames_total": 2, "consumer_behind_frames": 2, "refusals_total": 1}
    assert {name: samples[name].value for name in expected} == expected
    assert samples["source_frames_total"].labels == {"stream": "s", "source": NASTY}
    assert 100 <= samples["source_delay_seconds"].value < 100 + PATIENCE


def test_metrics_are_off_unless_asked_for_and_free_their_port():
    config = {"streams": {"s": "int64[]"}, "device": "cpu"}
    with rb.Server(config) as server:
        assert server.metrics is None
    config["metrics"] = free_port()
    for _ in range(2):
        with rb.Server(config) as server, pytest.raises(rb.ResourceError, match="can't serve metrics"):
            rb.Server(config | {"name": "other"})


def test_health_fails_while_the_loop_hangs_and_a_silent_client_holds_up_nobody(busy):
    health = busy.metrics.replace("/metrics", "/health")
    with socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(health).port)):
        assert FETCH(health).read() == b"ok\n"
    reader, writer = os.pipe()
    busy._service.loop.post(lambda: os.read(reader, 1))
    try:
        with pytest.raises(urllib.error.HTTPError, match="503"):
            FETCH(health)
    finally:
        os.write(writer, b"x")
    assert FETCH(health).status == 200


@pytest.mark.parametrize("command", [["top", "--once", "--interval", "0.1"], ["status"]], ids=["top", "status"])
def test_a_terminal_shows_the_counts_and_keeps_names_as_text(busy, command):
    shown = run(*command, env=os.environ | {"COLUMNS": "200"}).stdout
    assert r'a"\\n} 1\x1b[2J[red]\u202e' in shown and "\x1b" not in shown
    assert "batch_size 99 is more than" in shown
    if command[0] == "top":
        assert "2/4" in shown and "1.7 min" in shown


def test_top_shows_a_rate_and_outlives_its_daemon(launch):
    config = {"streams": {"s": "int64[]"}, "device": "cpu"}
    with rb.Server(config), rb.Producer("robot", "s", source="cam") as producer:
        top = launch(*COMMAND, "top", "--interval", "0.1")
        top.stdout.readline()
        producer.push(1)
        assert float(next(line for line in top.stdout if line.startswith("cam")).split()[1]) > 0
    next(line for line in top.stdout if "there is no daemon" in line)
    with rb.Server(config):
        next(line for line in top.stdout if line.startswith("daemon robot"))
    top.send_signal(signal.SIGINT)
    assert top.wait(PATIENCE) == 0


def test_systemd_hears_ready_and_then_the_watchdog_only_while_the_daemon_runs(serve, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")
        manager.settimeout(PATIENCE)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + manager.getsockname()[1:].decode())
        monkeypatch.setenv("WATCHDOG_USEC", "200000")
        daemon = serve("--stream", "s:int64[]")
        assert [manager.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        freeze(daemon.pid)
        manager.settimeout(0.3)
        with pytest.raises(TimeoutError):
            for _ in range(99):
                manager.recv(99)
        manager.settimeout(PATIENCE)
        daemon.terminate()
        daemon.send_signal(signal.SIGCONT)
        wait_until(lambda: manager.recv(99) == b"STOPPING=1")


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "ringbatch.service"
    unit.write_text((ROOT / "deploy" / unit.name).read_text().replace("/opt/ringbatch/bin/ringbatch", COMMAND[0]))
    try:
        verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    except FileNotFoundError:
        pytest.skip("systemd is not installed")
    assert verdict.returncode == 0 and unit.name not in verdict.stderr


def test_the_units_reload_fails_for_a_config_that_is_refused(serve, tmp_path):
    (config := tmp_path / "robot.toml").write_text('name = "other"\n[streams.s]\nspec = "uint8[4]"\n')
    daemon, lines = serve(config), (ROOT / "deploy/ringbatch.service").read_text().splitlines()
    words = (
        next(line for line in lines if line.startswith("ExecReload")).replace("$MAINPID", str(daemon.pid)).split()[1:]
    )
    assert run(*words).returncode == 0
    config.write_text(config.read_text() + "capacty = 4\n")
    assert (refused := run(*words)).returncode == 1 and "capacty" in refused.stderr
