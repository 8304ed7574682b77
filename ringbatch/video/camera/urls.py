"""A camera's URL: `${NAME}` from the environment, and the name that its frames get."""

import os
import re
from urllib.parse import quote

from ringbatch.errors import ConfigError
from ringbatch.errors.url_secrets import VARIABLE, is_ambiguous, is_url, without_secrets


def check_host(url: str) -> None:
    """Refuses a URL whose password could be taken for its host."""
    if is_url(url) and is_ambiguous(url.partition("://")[2]):
        raise ConfigError(
            'the URL has an "@" after a "/", "?" or "#", so it is unclear which part is its host. Put the password in '
            'an environment variable, and write ${NAME} in its place. In a path or a query, write "@" as %40.'
        )


def expanded(url: str) -> str:
    """A value in the user part or the query is escaped, so a password may have any character."""

    def value(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise ConfigError(f"its URL has {found[0]}, but there is no such variable in the environment.")
        before, after = url[: found.start()], url[found.end() :]
        in_user_part = is_url(before) and "/" not in before.partition("://")[2] and "@" in after
        escapes = in_user_part or ("?" in before and before.endswith("="))
        return quote(os.fsencode(os.environ[found[1]]), ":") if escapes else os.environ[found[1]]

    whole = VARIABLE.sub(value, url)
    check_host(url if is_url(url) else whole)
    return whole


def source_name(url: str) -> str:
    """Without the user part, and then also without the scheme."""
    return without_secrets(url).rpartition("@")[2]
