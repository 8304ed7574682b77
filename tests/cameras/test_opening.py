"""What is said about a camera that can't be opened."""

import socket
import threading
import time

import pytest

import ringbatch as rb
from ringbatch.cli.app import main
from ringbatch.video.camera import opening
from ringbatch.video.camera.settings import CameraSettings

REFUSAL = b"RTSP/1.0 401 Unauthorized\r\nCSeq: 1\r\n\r\n"
PAGE = b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<html>login</html>"


@pytest.mark.parametrize(
    ("scheme", "reply", "delay", "least", "message"),
    [
        ("rtsp", REFUSAL, 0.4, 5, "401"),
        ("rtsp", b"", 1, 0.2, "timed out after 0.2 s"),
        ("http", PAGE, 0, 5, "web page"),
    ],
    ids=["late refusal", "no answer", "web page"],
)
def test_a_failure_to_open_names_its_cause(monkeypatch, scheme, reply, delay, least, message):
    def answer():
        with server.accept()[0] as connection:
            connection.recv(4096)
            time.sleep(delay)
            connection.sendall(reply)

    monkeypatch.setattr(opening, "_LEAST_TO_OPEN", least)
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(rb.ResourceError, match=message):
            opening.open_camera(CameraSettings(f"{scheme}://127.0.0.1:{server.getsockname()[1]}/a", timeout=0.1))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("init {0}", "start it with a scheme"),
        ("publish site cam {0}", "start it with a scheme"),
        ("demo {0}", "start it with a scheme"),
        ("demo {0} {0}", "has no scheme"),
        ("serve {0}", "not a URL"),
        ("serve rtsp://{0}", "not a URL"),
        ("init rtsp://{0} rtsp://{0}", "extra argument"),
        ("init {0} {0}", "extra argument"),
        ("rtsp://{0}", "No such command"),
    ],
)
def test_a_mistyped_command_shows_no_password(monkeypatch, capsys, line, message):
    monkeypatch.setattr("sys.argv", ["ringbatch", *line.format("u:made-up@127.0.0.1/x").split()])
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.setattr("warnings.formatwarning", None)
    monkeypatch.setattr("sys.excepthook", None)  # `main` sets both.
    with pytest.raises(SystemExit):
        main()
    said = " ".join("".join(capsys.readouterr()).split())
    assert message in said and "made-up" not in said
