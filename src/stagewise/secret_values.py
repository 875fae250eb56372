"""Keeps secrets out of everything that is written.

Settings hold references, `${secret:NAME}`, and URLs without their password and signature. Jobs get the values from the
environment. `python -m stagewise.secret_values` copies stdin to stdout with the secrets hidden.
"""

import hashlib
import os
import re
import sys
from urllib.parse import unquote, urlsplit

from stagewise.errors import StagewiseError

REFERENCE = re.compile(r"\$\{secret:(?P<name>[^{},]+)(?:,(?P<default>[^{}]*))?\}")
URL = re.compile(r"\b[a-z][a-z0-9+.-]*://[^\s\"'<>]+")

_NAMES = "STAGEWISE_SECRET_NAMES"  # the variables that the config has named
_URL_PREFIX = "STAGEWISE_SECRET_URL_"
_SECRET_WORDS = {"TOKEN", "KEY", "SECRET", "PASSWORD", "CREDENTIALS"}
_SIGNATURE = re.compile(r"sig|(.*[-_])?(signature|token|secret|password|hmac)|api[-_]?key|access[-_]?key", re.I)
_GOES_WITH_SIGNATURE = re.compile(  # fields that change with the signature, at S3, Google, CloudFront and Azure
    r"x-(amz|goog)-.*|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|s(v|r|p|t|e|s|i|ip|pr|rt|k[a-z]+)", re.I
)
_RANDOM_KEY = re.compile(r"key=[\w-]{24,}")  # a shorter `key` is the name of an object
_SHORTEST_WITHIN_TEXT = 8  # a shorter value occurs in other text by chance
_SHORTEST_AS_WORD = 4


def is_secret_name(variable: str) -> bool:
    return not _SECRET_WORDS.isdisjoint(re.split(r"[^A-Z]+", variable.upper()))


def reference(variable: str, default: str | None = None) -> str:
    """Return the reference that the settings hold in place of the variable's value."""
    _remember(variable)
    return f"${{secret:{variable}}}" if default is None else f"${{secret:{variable},{default}}}"


def _named() -> list[str]:
    return os.environ.get(_NAMES, "").split()


def _remember(variable: str) -> None:
    if variable not in _named():
        os.environ[_NAMES] = " ".join([*_named(), variable])


def _split(url: str) -> tuple[str, list[str]]:
    """Return the URL without its secrets, and the secrets."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return url, []
    secrets = []
    if parts.password and not parts.password.endswith("}"):  # or else it is a reference
        secrets.append(parts.password)
        url = url.replace(f":{parts.password}@", "@", 1)
    fields = [(field, *field.partition("=")[::2]) for field in parts.query.split("&")]
    signed = {
        field: value
        for field, name, value in fields
        if (_SIGNATURE.fullmatch(name) or _RANDOM_KEY.fullmatch(field)) and not REFERENCE.search(value)
    }
    if signed:
        kept = [field for field, name, _ in fields if field not in signed and not _GOES_WITH_SIGNATURE.fullmatch(name)]
        url = url.replace(f"?{parts.query}", f"?{'&'.join(kept)}" if kept else "", 1)
    return url, [*secrets, *signed.values()]


def public_urls(text: str) -> str:
    """The text without the passwords and signatures of its URLs."""
    return URL.sub(lambda url: _split(url[0])[0], text) if "://" in text else text


def _url_variable(public_url: str) -> str:
    return _URL_PREFIX + hashlib.sha256(public_url.encode()).hexdigest()[:16]


def withhold_urls(text: str) -> str:
    """Like `public_urls`, but let `reveal` restore the full URLs in this process and its children."""
    for url in URL.findall(text) if "://" in text else ():
        public, secrets = _split(url)
        if secrets:
            os.environ[_url_variable(public)] = url
            _remember(_url_variable(public))
    return public_urls(text)


def reveal(text: str, *, only_named: bool = False) -> str:
    """Fill in the text's secrets. `only_named` stops stored text from reading variables the config did not name."""

    def value(match: re.Match[str]) -> str:
        if only_named and not (match["name"] in _named() and match["name"] in os.environ):
            return match[0]
        if match["name"] not in os.environ and match["default"] is None:
            raise StagewiseError(f"The config needs the environment variable {match['name']}, which is not set.")
        _remember(match["name"])
        return os.environ.get(match["name"], match["default"])

    if "://" in text:
        text = URL.sub(lambda url: os.environ.get(_url_variable(url[0]), url[0]), text)
    return REFERENCE.sub(value, text) if "${secret:" in text else text


def values() -> dict[str, str]:
    """Map each secret that the config names to its placeholder, longest first."""
    found = {}
    for variable in _named():
        value = os.environ.get(variable, "")
        if variable.startswith(_URL_PREFIX):
            found.update({form: "<hidden>" for secret in _split(value)[1] for form in (secret, unquote(secret))})
        else:
            found[value] = f"${{secret:{variable}}}"
    return {value: found[value] for value in sorted(found, key=len, reverse=True) if value}


def are_in_use() -> bool:
    return _NAMES in os.environ


def conceal(text: str) -> str:
    """The text with references in place of the config's secrets. `reveal` undoes this, so it suits saved state."""
    if not are_in_use():
        return text
    for variable in _named():
        value = os.environ.get(variable, "")
        is_whole_text = value == text and len(value) >= _SHORTEST_AS_WORD
        if is_whole_text or (len(value) >= _SHORTEST_WITHIN_TEXT and value in text):
            placeholder = public_urls(value) if variable.startswith(_URL_PREFIX) else f"${{secret:{variable}}}"
            text = text.replace(value, placeholder)
    return text


def hide(text: str) -> str:
    """The text without any secret, for a log or for settings."""
    text = public_urls(text)
    for value, placeholder in values().items():
        if len(value) >= _SHORTEST_WITHIN_TEXT or value == text:
            text = text.replace(value, placeholder)
        elif len(value) >= _SHORTEST_AS_WORD:
            text = placeholder.join(re.split(rf"(?<![\w.]){re.escape(value)}(?!\w)", text))
    return text


if __name__ == "__main__":
    with open(0, encoding="utf-8", errors="surrogateescape", newline="") as lines:
        for line in lines:
            sys.stdout.buffer.write(hide(line).encode(errors="surrogateescape"))
            sys.stdout.buffer.flush()
