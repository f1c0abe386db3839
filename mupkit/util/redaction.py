"""Keep secrets out of the files that mupkit writes, by keeping only what cannot hold one."""

import re
from typing import Any

MASK = "***"
_SCHEME = re.compile(r"\b[a-z][a-z0-9+]{0,15}://", re.IGNORECASE)
_LOGIN = re.compile(r"[^\s/:]+:[^\s/]+@")
# A password may hold any character, so a login runs to the last @ of its URL.
_URL_LOGIN = re.compile(r"(?<=://)[^\s\"']*@")
_URL_QUERY = re.compile(r"(://[^\s\"'?]*\?)[^\s\"']*[^\s\"',\]}]")


def without_urls(value: Any) -> Any:
    """Return a config's value with each URL cut to its scheme. Any other part may be a secret."""
    if isinstance(value, dict):
        return {key: without_urls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_urls(item) for item in value]
    if not isinstance(value, str):
        return value
    if "://" in value:
        scheme = _SCHEME.match(value)
        return scheme[0] + MASK if scheme else MASK
    return MASK if _LOGIN.match(value) else value


def without_credentials(text: str) -> str:
    """Mask the logins and queries of URLs, for a file that needs their hosts and paths."""
    return _URL_QUERY.sub(rf"\1{MASK}", _URL_LOGIN.sub(f"{MASK}@", text))
