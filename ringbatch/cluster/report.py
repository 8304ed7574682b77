"""One status for the whole fleet, in the shape of a daemon's, so that all that shows the one can show the other."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ringbatch.cluster.shares import Shares
from ringbatch.cluster.site import Site
from ringbatch.daemon.config import Config
from ringbatch.errors.url_secrets import without_secrets
from ringbatch.video.camera.settings import CameraSettings

_NO_STATUS: dict[str, Any] = {"listen": [None], "streams": {}, "cameras": {}, "refused": 0, "last_refusal": None}
# Calls to Ray hang while its head is out of reach. After this long, what the daemons last said is no longer shown.
_STALE = 10.0


def describe(config: Config, sites: Sequence[Site], shares: Shares, untended: float) -> dict[str, Any]:
    """`untended` is the seconds since the daemons were last looked at."""
    stale = f"Ray has not answered for {untended:.0f} s. Is its head running?" if untended > _STALE else None
    up = {site.name: site.status for site in sites if site.up and site.status and not stale}
    objections = {name: str(error) for site in sites if site.up for name, error in site.objections.items()}
    placed = shares.sources.daemons | shares.cameras.daemons
    sources = Counter(placed.values())
    cameras = {}
    for name, settings in config.cameras.items():
        daemon = shares.cameras.daemons.get(name)
        reported = up.get(daemon or "", _NO_STATUS)["cameras"].get(name)
        cameras[name] = (reported or _waiting(settings, objections.get(name))) | {"daemon": daemon}
    return {
        "streams": {f"{daemon}/{name}": stream for daemon in up for name, stream in up[daemon]["streams"].items()},
        "cameras": cameras,
        "daemons": [_daemon(site, sources[site.name], stale) for site in sites],
        "placed": placed,
        "moves": shares.sources.moves + shares.cameras.moves,
    }


def _waiting(camera: CameraSettings, error: str | None) -> dict[str, Any]:
    """For one that no daemon has reported on yet."""
    return {
        "url": without_secrets(camera.url),
        "streams": list(camera.streams),
        "state": "waiting",
        **dict.fromkeys(("rate", "cpu", "bit_rate"), 0.0),
        **dict.fromkeys(("frames", "lost", "reconnects"), 0),
        "last_error": error,
        **dict.fromkeys(("age", "codec", "size", "key_interval", "clock", "pid")),
    }


def _daemon(site: Site, sources: int, stale: str | None) -> dict[str, Any]:
    status, up = site.status or _NO_STATUS, site.up and not stale
    cameras = status["cameras"] if up else {}
    objection = next(iter(site.objections.values()), None)
    error = stale or site.error or (refusal.error if (refusal := site.refusal) else objection) or site.models.error
    return {
        "name": site.name,
        "node": site.seat.node,
        "host": site.host,
        "state": "up" if up else "dead" if site.gone else "down",
        "listen": status["listen"][0],
        "sources": sources,
        "cameras": len(cameras),
        "cpu": round(sum(camera["cpu"] for camera in cameras.values()), 3),
        "cores": site.cores,
        "unread": sum(stream["unread"] for stream in status["streams"].values()),
        "refused": status["refused"],
        "last_refusal": status["last_refusal"],
        "error": str(error) if error else None,
    }
