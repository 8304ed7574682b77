import pytest

from tests.support.cameras import PASSWORD, MjpegServer, RtspCamera, RtspServer


@pytest.fixture
def rtsp(cleanup, tmp_path, monkeypatch):
    """The server. `rtsp.camera(path, ...)` starts publishing to it."""
    monkeypatch.setenv("CAMERA_PASSWORD", PASSWORD)
    cleanup.callback((server := RtspServer(tmp_path)).kill)

    def camera(*arguments):
        cleanup.callback((publisher := RtspCamera(server, *arguments)).close)
        return publisher

    server.camera = camera
    return server


@pytest.fixture
def mjpeg(cleanup):
    cleanup.callback((server := MjpegServer()).close)
    return server
