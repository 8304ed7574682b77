"""A camera's URL: `${NAME}` from the environment, and a form with no secret in it."""

import os
import re
from urllib.parse import quote

from ringbatch.errors import ConfigError

HIDDEN = "***"
VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
# Makers name their passwords in many ways, so a query shows only the values that are known to pick a picture.
_HARMLESS_KEYS = "action", "cam", "camera", "ch", "channel", "chn", "fps", "profile", "resolution", "stream", "subtype"
_PLAIN_VALUE = re.compile(r"\w{1,16}")
# Some recorders have their query in the path, as in /user=admin&password=x&channel=1.
_SECRET_IN_PATH = re.compile(r"((?:pass|pw|token|secret|key|auth|sig)[a-z]*=).*", re.I | re.S)
_HOST = re.compile(r"([\w.-]+)(:\d+)?/")


def is_url(where: str) -> bool:
    return "://" in where


def expanded(url: str) -> str:
    """A value in the user part or the query is escaped, so a password may have any character."""

    def value(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise ConfigError(f"its URL has {found[0]}, but there is no such variable in the environment.")
        before, after = url[: found.start()], url[found.end() :]
        in_user_part = is_url(before) and "/" not in before.partition("://")[2] and "@" in after
        escapes = in_user_part or ("?" in before and before.endswith("="))
        return quote(os.fsencode(os.environ[found[1]]), ":") if escapes else os.environ[found[1]]

    return VARIABLE.sub(value, url)


def without_secrets(where: str) -> str:
    """For a URL as it was typed. `${NAME}` stays, since it tells nothing."""
    if not is_url(where):
        return where
    scheme, _, rest = where.partition("://")
    user, at, address = rest.rpartition("@")
    if re.search(r"[/?].*=|/.*\?", user):  # The "@" may be in a password in the path or the query, or may end one.
        host = _HOST.match(rest)
        return f"{scheme}://{host[1]}/{HIDDEN}" if host else f"{scheme}://{HIDDEN}"
    address, mark, query = address.partition("?")
    name, colon, password = user.partition(":")
    user = f"{name}:{_shown(password)}" if colon and _PLAIN_VALUE.fullmatch(name) else _shown(user)
    address = _SECRET_IN_PATH.sub(lambda found: found[1] + _shown(found[0][len(found[1]) :]), address)
    mark = "" if _SECRET_IN_PATH.search(address) else mark  # What follows may be the rest of that password.
    query = "&".join(map(_shown_item, query.split("&"))) if mark else ""
    return f"{scheme}://{user if at else ''}{at}{address}{mark}{query}"


def source_name(url: str) -> str:
    """Without the user part, and then also without the scheme."""
    return without_secrets(url).rpartition("@")[2]


def _shown(secret: str) -> str:
    return secret if VARIABLE.fullmatch(secret) else HIDDEN


def _shown_item(item: str) -> str:
    key, equals, value = item.partition("=")
    if not equals or not _PLAIN_VALUE.fullmatch(key):
        return _shown(item)
    return f"{key}={value if key.lower() in _HARMLESS_KEYS and _PLAIN_VALUE.fullmatch(value) else _shown(value)}"
