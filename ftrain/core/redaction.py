"""Takes passwords and signatures out of the URLs in whatever is stored, sent or shown."""

import re
from typing import Any

HIDDEN = "***"

_URL = re.compile(r"""(?P<scheme>[a-z][a-z0-9+.-]*)://[^\s"'<>]*[^\s"'<>.,;)]""", re.IGNORECASE)
# The secret of an access key may contain a slash.
_PASSWORD = re.compile(r"(?<=://)([^/?@:\[]*:)(?!\d*(?:[/?]|$))[^@]*(?:@[^/?@]*)*@")
_WEB_USER = re.compile(r"(?<=://)[^/?]*@")
_PARAMETER = re.compile(r"([?&])([^=&]*)=[^&]*")
_HARMLESS = {"dl", "download", "export", "format", "raw", "ref", "revision", "versionid"}


def redacted(value: Any) -> Any:
    """Returns a string, or a tree of them, with the secrets in its URLs hidden.

    User names are hidden too in http(s) URLs, where one may be a token. In other URLs it may name a container.
    """
    if isinstance(value, dict):
        return {key: redacted(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(redacted, value))
    return _URL.sub(_without_secrets, value) if isinstance(value, str) and "://" in value else value


def _without_secrets(found: re.Match[str]) -> str:
    url = _PASSWORD.sub(rf"\1{HIDDEN}@", found[0], count=1)
    if found["scheme"].lower() in ("http", "https"):
        url = _WEB_USER.sub(f"{HIDDEN}@", url, count=1)
    return _PARAMETER.sub(lambda each: each[0] if each[2].lower() in _HARMLESS else f"{each[1]}{each[2]}={HIDDEN}", url)
