"""The URL of an OpenAI-compatible server, and the API key to send to it."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from toxprune_surgery.utils.errors import UsageError

OPENAI_API_URL = "https://api.openai.com/v1"
# No user, password or query: the URL is printed, so it must not contain a secret.
_URL_PATTERN = re.compile(r"https?://(\[[\da-f:.]+\]|[\w.-]+)(:\d{1,5})?(/[^\s?#]*)?", re.IGNORECASE)
_COMPLETIONS_ROUTE = re.compile(r"(/chat)?/completions$")


@dataclass(frozen=True)
class Endpoint:
    """A model on an OpenAI-compatible server."""

    url: str
    model: str
    url_flag: str  # the flag that supplied the URL, for error messages
    key_variable: str  # the environment variable that contains the API key

    def __post_init__(self) -> None:
        if not _URL_PATTERN.fullmatch(self.url):
            raise UsageError(
                f"{self.url_flag} takes a URL like http://localhost:8000/v1, with no user, password "
                f"or query. Set the API key in {self.key_variable}."
            )

    @property
    def base_url(self) -> str:
        """The API's base URL, even if `url` is only a host or includes the completions route."""
        url = self.url.rstrip("/")
        return _COMPLETIONS_ROUTE.sub("", url) if urlsplit(url).path else f"{url}/v1"

    def has_same_origin(self, url: str) -> bool:
        return urlsplit(self.url.lower())[:2] == urlsplit(url.lower())[:2]

    def read_api_key(self) -> str:
        key = os.environ.get(self.key_variable, "")
        # OPENAI_API_KEY is often set for other programs, so it is sent only to OpenAI.
        if not key and self.has_same_origin(OPENAI_API_URL):
            key = os.environ.get("OPENAI_API_KEY", "")
        if not re.fullmatch(r"[!-~]*", key.strip()):
            raise UsageError(
                f"The API key contains a space or a non-ASCII character. Set {self.key_variable} again."
            )
        return key.strip()
