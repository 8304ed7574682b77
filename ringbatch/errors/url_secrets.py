"""Finds the passwords in a URL, and gives a form that has none."""

import re

HIDDEN = "***"
VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
# Makers name their passwords in many ways, so a query shows only the values that are known to pick a picture.
_HARMLESS_KEYS = "action", "cam", "camera", "ch", "channel", "chn", "fps", "profile", "resolution", "stream", "subtype"
_PLAIN_VALUE = re.compile(r"\w{1,16}")
# Some recorders have their query in the path, as in /user=admin&password=x&channel=1.
_SECRET_IN_PATH = re.compile(r"((?:pass|pw|token|secret|key|auth|sig)[a-z]*=).*", re.I | re.S)
# FFmpeg ends the host at the first of / ? #. A later "@" is plainly not the end of a password if no colon comes before
# the path, or if only a port's does and the "@" is in a value.
_LATE_AT = re.compile(r"[^/?#]*[/?#].*@", re.S)
_HOST_BEFORE_LATE_AT = re.compile(r"((?:[^:@/?#\[]+|\[[\w:.%]+\]))(?:[/?]|:\d+[/?][^@]*=)")
_NO_SCHEME = re.compile(r"[^/]*:.*@|[^@]*\?.*=|(?i:rtsps?|https?):")


def is_url(where: str) -> bool:
    return "://" in where


def lacks_scheme(where: str) -> bool:
    """Whether it looks like a URL whose `scheme://` is missing or mistyped, and so may have a password."""
    return bool(_NO_SCHEME.match(where.partition("://")[0]))


def without_secrets(where: str) -> str:
    """For a URL as it was typed. `${NAME}` stays, since it tells nothing."""
    if not is_url(where):
        return where
    scheme, _, rest = where.partition("://")
    user, at, address = rest.rpartition("@")
    if _LATE_AT.match(rest):  # The "@" may be in a password in the path or the query, or may end one.
        host = _HOST_BEFORE_LATE_AT.match(rest)
        return f"{scheme}://{host[1]}/{HIDDEN}" if host else f"{scheme}://{HIDDEN}"
    address, mark, query = address.partition("?")
    name, colon, password = user.partition(":")
    user = f"{name}:{_shown(password)}" if colon and _PLAIN_VALUE.fullmatch(name) else _shown(user)
    address = _SECRET_IN_PATH.sub(lambda found: found[1] + _shown(found[0][len(found[1]) :]), address)
    mark = "" if _SECRET_IN_PATH.search(address) else mark  # What follows may be the rest of that password.
    query = "&".join(map(_shown_item, query.split("&"))) if mark else ""
    return f"{scheme}://{user if at else ''}{at}{address}{mark}{query}"


def is_ambiguous(rest: str) -> bool:
    return bool(_LATE_AT.match(rest)) and not _HOST_BEFORE_LATE_AT.match(rest)


def _shown(secret: str) -> str:
    return secret if VARIABLE.fullmatch(secret) else HIDDEN


def _shown_item(item: str) -> str:
    key, equals, value = item.partition("=")
    if not equals or not _PLAIN_VALUE.fullmatch(key):
        return _shown(item)
    return f"{key}={value if key.lower() in _HARMLESS_KEYS and _PLAIN_VALUE.fullmatch(value) else _shown(value)}"
