"""Camera configs as users type them, and URLs with secrets."""

import dataclasses
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import ringbatch as rb
from ringbatch.daemon.config import Config
from ringbatch.errors.url_secrets import without_secrets
from ringbatch.video.camera.opening import how_to_open
from ringbatch.video.camera.urls import expanded, source_name

STREAMS = {"cam": "uint8[3,8,8]", "lidar": "float32[<=9,3]", "small": {"spec": "uint8[3,8,8]", "from": "cam"}}


def camera(**entry):
    return Config.load({"streams": STREAMS, "cameras": {"door": {"streams": "cam"} | entry}}).cameras["door"]


def test_a_camera_typed_loosely_is_the_same_camera(tmp_path):
    text = '\ufeff[streams.cam]\r\nspec = "uint8[3,8,8]"\r\n[Cameras.door]\r\nURL = " /dev/video0 "\r\nFPS = "5"\r\n'
    text += (
        'size = "1280 X 720"\r\nformat = "MJPG"\r\nrate = 30\r\n[Cameras.file]\r\nurl = "a.mp4"\r\ninfo = { K = [1] }'
    )
    (path := tmp_path / "site.toml").write_bytes(text.encode())
    cameras = Config.load(path).cameras
    assert cameras["door"] == camera(url="/dev/video0", fps=5, size=[1280, 720], format="mjpeg", rate=30.0)
    assert cameras["file"].url == str(tmp_path / "a.mp4") and camera(**cameras["file"].table()) == cameras["file"]
    options = how_to_open(dataclasses.replace(cameras["door"], url="/dev/null"))[1]["options"]
    assert (options["video_size"], options["framerate"], options["input_format"]) == ("1280x720", "30.0", "mjpeg")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"url": ["rtsp://a:made-up@h"]}, "needs a url"),
        ({"url": "a:made-up@host/main"}, "has no scheme"),
        ({"url": "rtsp://a:${made-up@h"}, "doesn't start a variable"),
        ({"url": "rtsp://a:x@made-up#y@h/main"}, "unclear which part is its host"),
        ({"fps": 0}, "fps must be a number"),
        ({"fps": "nan"}, "fps must be a number"),
        ({"size": "1280x720"}, "is for a V4L2 device"),
        ({"streams": ["lidar"]}, "need a stream of one field"),
        ({"streams": ["small"]}, "streams must list some of"),
        ({"transport": "http"}, "transport must be"),
        ({"info": 3}, "info must be a dict"),
        ({"password": "made-up"}, "is not a key here"),
    ],
)
def test_a_wrong_camera_is_refused_with_its_cause_and_without_its_password(entry, message):
    with pytest.raises(rb.ConfigError, match=f'camera "door": .*{message}') as raised:
        camera(**{"url": "rtsp://a:made-up@h"} | entry)
    assert "made-up" not in str(raised.value)


def test_a_variable_is_needed_only_by_the_daemon_that_opens_the_camera(monkeypatch):
    monkeypatch.delenv("DOOR", raising=False)
    config = {"device": "cpu", "streams": {"cam": "uint8[3,8,8]"}, "cameras": {"door": "rtsp://a:${DOOR}@127.0.0.1"}}
    loaded = Config.load(config)
    with pytest.raises(rb.ConfigError, match=r'camera "door".*\$\{DOOR\}'):
        rb.Server(loaded)
    monkeypatch.setenv("DOOR", "p@ss/#&")
    assert expanded("rtsp://a:${DOOR}@h/x?k=${DOOR}") == "rtsp://a:p%40ss%2F%23%26@h/x?k=p%40ss%2F%23%26"
    assert expanded("${DOOR}") == "p@ss/#&"
    assert "made-up" not in repr(camera(url="rtsp://a:made-up@h")) and Path(camera(url="a.mp4").url).is_absolute()


@pytest.mark.parametrize(
    "template",
    [
        "rtsp://admin:{}@192.0.2.7:554/main",
        "rtsp://admin:{}@[2001:db8::1]/main",
        "http://192.0.2.7/video.cgi?user=a&anything={}&channel=1",
        "http://192.0.2.7/video.cgi?auth={}",
        "rtsp://192.0.2.7/user=admin&password={}&channel=1",
        "rtsp://192.0.2.7:554/user=admin_password={}_channel=1.sdp?real_stream",
    ],
)
def test_no_part_of_a_password_is_shown(template):
    for password in ("SEC", *(f"SEC{sign}RET" for sign in "@:/?#&=%! "), "SEC@RET/SEC?RET", "SEC/RET@SEC"):
        shown = without_secrets(template.format(password)) + source_name(template.format(password))
        assert "SEC" not in shown and "RET" not in shown, (password, shown)


def test_a_url_without_secrets_still_says_which_camera_it_is():
    assert without_secrets("rtsp://a:${P}@h:554/x?channel=2&token=t") == "rtsp://a:${P}@h:554/x?channel=2&token=***"
    assert source_name("rtsp://a:b@h/x") == "h/x" and source_name("rtsp://h/x") == "rtsp://h/x"


def test_the_host_that_is_shown_is_the_host_that_is_used(monkeypatch):
    for password in ("x@other#y", "x@other/y", "x@other?y", "x@other/a?b=c", "x#y", "x/y", "80/y"):
        monkeypatch.setenv("WHOLE", url := f"http://u:{password}@host/cam")
        for typed in url, "${WHOLE}":
            with pytest.raises(rb.ConfigError, match=r"unclear which part is its host.*\$\{NAME\}"):
                expanded(typed)
    for url in "http://u:x@y@host/cam", "http://host/a@2x.mp4", "http://host:80/x?pwd=a@b", "http://[::1]/a@b":
        shown, used = urlsplit(without_secrets(url)), urlsplit(expanded(url))
        assert shown.hostname == used.hostname
