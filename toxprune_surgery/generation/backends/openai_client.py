"""A client for OpenAI-compatible servers, shared by `audit --url` and the LLM judge of `eval`."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from itertools import count
from multiprocessing.pool import ThreadPool
from random import uniform
from threading import Event
from time import monotonic, time
from typing import Any, NamedTuple

import httpx2

from toxprune_surgery.generation.backends.endpoint import Endpoint
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.progress import ProgressCallback

JsonObject = dict[str, Any]

MAX_CONCURRENCY = 256
_MAX_RETRIES = 4
_INITIAL_BACKOFF_SECONDS, _MAX_RETRY_AFTER_SECONDS = 0.5, 60.0
# Requests that compete for a per-minute quota can be rejected in several consecutive minutes.
_MAX_RATE_LIMIT_RETRIES = 10
_DEADLINE_SECONDS = 600  # for one response; a request may queue behind all the others
_CONNECT_TIMEOUT_SECONDS = 10
MAX_RESPONSE_MEGABYTES = 8
_RETRYABLE_STATUS_CODES = {408, 409, 429}  # and every status of 500 or above
# These statuses can depend on one request's content, as when a moderation filter returns 403.
_REFUSAL_STATUS_CODES = {400, 403, 413, 422, 451, 500}
# These values turn off sampling steps that servers enable by default, and that local generation lacks.
# llama.cpp has a min_p of 0.05, and both it and vLLM take defaults from the model's files.
NEUTRAL_PARAMETERS = {"min_p": 0, "repeat_penalty": 1, "repetition_penalty": 1}
# The replacement name for a parameter that the server rejects, or None to omit the parameter.
_PARAMETER_FALLBACKS = {
    "max_tokens": "max_completion_tokens",
    **dict.fromkeys(("top_k", "top_p", "temperature", "seed", *NEUTRAL_PARAMETERS)),
}


class _HttpResponse(NamedTuple):
    """A completely read HTTP response."""

    status_code: int
    headers: httpx2.Headers
    content: bytes

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")


class RequestRefusedError(ToxPruneError):
    """The server refused one request. Other requests may still succeed."""

    def __init__(self, message: str, response_text: str = "") -> None:
        super().__init__(message)
        self.response_text = response_text  # unredacted, so it must not be printed


class InvalidResponseError(RequestRefusedError):
    """The server returned HTTP 200 without a completion."""


class OpenAIClient:
    """Sends completion requests concurrently, with retries.

    The constructor sends the harmless `probe_request`, so that a wrong URL, model or API key fails early.
    """

    def __init__(self, endpoint: Endpoint, probe_request: JsonObject) -> None:
        self._endpoint, self._api_key, self._probe_request = endpoint, endpoint.read_api_key(), probe_request
        self._stop_event = Event()
        self.last_refusal: RequestRefusedError | None = None
        self._parameter_overrides: dict[str, str | None] = {}
        with self._create_http_client(1) as http_client:
            self.probe_response = self._probe_server(http_client)

    @property
    def dropped_parameters(self) -> list[str]:
        return [name for name, replacement in self._parameter_overrides.items() if replacement is None]

    def fetch_choices(
        self,
        requests: Sequence[JsonObject],
        concurrency: int,
        advance: ProgressCallback = lambda amount: None,
    ) -> Iterator[JsonObject | None]:
        """Yield each request's first choice, in order, or None where the server refused that one request.

        A failure that would affect every request raises `ToxPruneError`.
        """
        concurrency = min(concurrency, MAX_CONCURRENCY)
        self._stop_event.clear()
        # ThreadPool uses daemon threads, so unlike an executor it does not block exit on a slow server.
        with self._create_http_client(concurrency) as http_client, ThreadPool(concurrency) as pool:
            try:
                for choice in pool.imap(partial(self._fetch_choice, http_client), requests):
                    advance(1)
                    yield choice
            finally:  # after an error or Ctrl-C, stop retrying
                self._stop_event.set()

    def fetch_response(self, request: JsonObject) -> JsonObject:
        """Return the whole response to one request. A refusal raises `RequestRefusedError`."""
        self._stop_event.clear()
        with self._create_http_client(1) as http_client:
            return self._send_request(http_client, request)

    def _create_http_client(self, concurrency: int) -> httpx2.Client:
        return httpx2.Client(
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
            timeout=httpx2.Timeout(_DEADLINE_SECONDS, connect=_CONNECT_TIMEOUT_SECONDS),
            limits=httpx2.Limits(max_connections=concurrency, max_keepalive_connections=concurrency),
            follow_redirects=False,
            # A proxy from the environment could read the API key over plain HTTP.
            trust_env=self._endpoint.url.lower().startswith("https"),
        )

    def _probe_server(self, http_client: httpx2.Client) -> JsonObject:
        """Send the probe request, renaming or omitting each parameter that the server rejects by name."""
        while True:
            try:
                return self._send_request(http_client, self._probe_request)
            except RequestRefusedError as refusal:
                remaining_parameters = [
                    name
                    for name in _PARAMETER_FALLBACKS
                    if name in self._probe_request and name not in self._parameter_overrides
                ]
                rejected_parameter = next(
                    (name for name in remaining_parameters if name in refusal.response_text), None
                )
                if rejected_parameter is None:
                    raise
                self._parameter_overrides[rejected_parameter] = _PARAMETER_FALLBACKS[rejected_parameter]

    def _fetch_choice(self, http_client: httpx2.Client, request: JsonObject) -> JsonObject | None:
        try:
            return dict(self._send_request(http_client, request)["choices"][0])
        except RequestRefusedError as refusal:
            self.last_refusal = refusal
            # A revoked key or exhausted credit can return the same status. The probe then raises too.
            self._send_request(http_client, self._probe_request)
            return None

    def _send_request(self, http_client: httpx2.Client, request: JsonObject) -> JsonObject:
        parameters = {
            sent_name: value
            for name, value in request.items()
            if (sent_name := self._parameter_overrides.get(name, name))
        }
        route = "chat/completions" if "messages" in request else "completions"
        response = self._post_with_retries(http_client, route, {"model": self._endpoint.model, **parameters})
        if response.status_code != 200:
            raise self._build_status_error(response)
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            response_body = json.loads(response.content)
            field, expected_type = ("message", dict) if "messages" in request else ("text", str)
            if isinstance(response_body["choices"][0][field], expected_type):
                return dict(response_body)
        raise InvalidResponseError(
            f"{self._endpoint.url} returned no completion: {self._describe_invalid_body(response)} "
            f"Response: {self._quote_redacted(response.text)}."
        )

    def _describe_invalid_body(self, response: _HttpResponse) -> str:
        url_hint = (
            f"Check that {self._endpoint.url_flag} is the base URL of an OpenAI-compatible API, which "
            "usually ends in /v1."
        )
        if response.content.lstrip().startswith(b"<"):
            return f"the body is HTML, such as a proxy's login or error page. {url_hint}"
        try:
            json.loads(response.content)
        except UnicodeDecodeError as error:
            return f"the body is not valid UTF-8 at byte {error.start:,}. Check the server's log."
        except ValueError, RecursionError:
            return f"the body is not JSON. {url_hint}"
        return f"the JSON has no choice with a message or a text. {url_hint}"

    def _post_with_retries(self, http_client: httpx2.Client, route: str, body: JsonObject) -> _HttpResponse:
        """POST `body`, retrying transient failures with exponential backoff. Return the last response."""
        for attempt in count():
            delay_seconds = _INITIAL_BACKOFF_SECONDS * 2**attempt * uniform(0.75, 1.25)
            max_retries = _MAX_RETRIES
            try:
                response = self._post(http_client, route, body)
            except UnicodeError:
                raise ToxPruneError("A prompt contains undecodable bytes. Pass it as UTF-8.") from None
            except (httpx2.RequestError, httpx2.InvalidURL) as error:
                response, reason = None, self._quote_redacted(str(error) or type(error).__name__)
            if response is not None:
                if response.status_code < 500 and response.status_code not in _RETRYABLE_STATUS_CODES:
                    break
                # OpenAI reports an account without credit as a 429, which no delay resolves.
                if response.status_code == 429 and b"insufficient_quota" not in response.content:
                    max_retries = _MAX_RATE_LIMIT_RETRIES
                if (retry_after := _parse_retry_after(response.headers)) is not None:
                    delay_seconds = retry_after
            if attempt >= max_retries or self._stop_event.wait(min(delay_seconds, _MAX_RETRY_AFTER_SECONDS)):
                break
        if response is None:
            raise ToxPruneError(
                f"Cannot reach {self._endpoint.url} ({reason}). Check {self._endpoint.url_flag} and that the "
                "server is running, then run the same command again."
            )
        return response

    def _post(self, http_client: httpx2.Client, route: str, body: JsonObject) -> _HttpResponse:
        """POST `body`, and read the response within the size limit and the deadline."""
        url, deadline = self._endpoint.url, monotonic() + _DEADLINE_SECONDS
        timeout_error = ToxPruneError(
            f"{url} did not finish a response in {_DEADLINE_SECONDS} seconds. Check the server's log, or "
            "lower --batch-size."
        )
        content = bytearray()
        try:
            with http_client.stream("POST", f"{self._endpoint.base_url}/{route}", json=body) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_RESPONSE_MEGABYTES * 10**6:
                        raise ToxPruneError(
                            f"A response from {url} is over the limit of {MAX_RESPONSE_MEGABYTES} MB. Check "
                            f"{self._endpoint.url_flag}, and that the server applies max_tokens."
                        )
                    if monotonic() > deadline:
                        raise timeout_error
        except httpx2.ReadTimeout:
            raise timeout_error from None
        return _HttpResponse(response.status_code, response.headers, bytes(content))

    def _build_status_error(self, response: _HttpResponse) -> ToxPruneError:
        endpoint, status = self._endpoint, response.status_code
        retry_hint = "then run the same command again."
        # Servers echo part of a rejected API key, so the response body is not shown for these statuses.
        hints = {
            401: f"Set a valid API key in {endpoint.key_variable}.",
            402: f"Add credit to the account, {retry_hint}",
            403: f"Set an API key with access to this model in {endpoint.key_variable}.",
            404: f"Check that it serves a model named {endpoint.model}, and that {endpoint.url_flag} ends "
            "in the API's base path, usually /v1.",
            429: f"Wait or raise the quota, {retry_hint}",
        }
        hint = hints.get(status, f"Response: {self._quote_redacted(response.text)}.")
        if 300 <= status < 400:
            hint = f"Redirects are not followed: pass the final URL as {endpoint.url_flag}."
        elif status >= 500:
            hint += f" Wait until the server has recovered, {retry_hint}"
        message = f"{endpoint.url} returned HTTP {status}. {hint}"
        if status not in _REFUSAL_STATUS_CODES:
            return ToxPruneError(message)
        return RequestRefusedError(message, response.text if status in (400, 422) else "")

    def _quote_redacted(self, text: str) -> str:
        """Return the start of `text` as an ASCII literal, with the API key redacted."""
        return ascii((text.replace(self._api_key, "[key]") if self._api_key else text)[:300])


def _parse_retry_after(headers: httpx2.Headers) -> float | None:
    """Return the delay in seconds from `retry-after-ms`, or from `Retry-After` as seconds or a date."""
    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) * seconds_per_unit
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(value).timestamp() - time())
    return None
