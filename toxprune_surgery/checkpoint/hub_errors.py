"""Convert huggingface_hub errors into a `ToxPruneError` that names the cause and the fix."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from toxprune_surgery.utils.errors import ToxPruneError

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

LOGIN_HINT = "Run `hf auth login`, or set HF_TOKEN"
_RETRY_HINT = "run the same command again"
# Access tokens, and the query string of a signed storage URL.
_SECRET_PATTERN = re.compile(r"\bhf_\w{12,}|(?<=Bearer )\S+|(?<=\w)\?\S*=\S*")


@contextmanager
def wrap_hub_errors(repo: str) -> Iterator[None]:
    """Convert a failed request for `repo`. Other errors, such as a full disk, propagate unchanged."""
    try:
        yield
    except ToxPruneError:
        raise
    except Exception as error:
        # The client wraps the specific error in generic ones, so check the innermost cause first.
        for cause in reversed(list(_iter_causes(error))):
            if message := _describe_error(cause, repo):
                # Not chained: a traceback would show the request, which may contain a secret.
                raise ToxPruneError(message) from None
        raise


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _describe_error(error: BaseException, repo: str) -> str | None:
    import httpx2
    from huggingface_hub import errors

    match error:
        case errors.HfHubHTTPError():
            return _describe_http_error(error, repo)
        case errors.OIDCError():
            return f"The Hub's OIDC login failed. {sanitize_message(error)}."
        case errors.OfflineModeIsEnabled():
            return f"{repo} needs the Hub, and HF_HUB_OFFLINE is set. Unset it."
        case errors.HFValidationError():
            return f"{repo!r} is neither a directory nor a Hub id (NAMESPACE/NAME). Check the spelling."
        case httpx2.LocalProtocolError() | UnicodeEncodeError() if _is_token_malformed():
            return f"The Hugging Face token contains an invalid character. {LOGIN_HINT} again."
        case httpx2.ConnectError() | httpx2.ConnectTimeout() | httpx2.ProxyError():
            detail = sanitize_message(error)
            return f"Cannot reach the Hub for {repo} ({detail}). Check the network, and {_RETRY_HINT}."
        case httpx2.UnsupportedProtocol() | httpx2.InvalidURL():
            return f"The Hub URL is not valid ({sanitize_message(error)}). Check HF_ENDPOINT."
        case OverflowError() if "timeout" in str(error):
            return "A Hub timeout is too long. Lower HF_HUB_ETAG_TIMEOUT or HF_HUB_DOWNLOAD_TIMEOUT."
        case httpx2.RequestError():
            detail = sanitize_message(error)
            return f"The connection to the Hub dropped for {repo} ({detail}). To finish, {_RETRY_HINT}."
        case errors.LocalEntryNotFoundError() | errors.FileMetadataError() | errors.XetDownloadError():
            return (
                f"Cannot download {repo} ({sanitize_message(error)}). Check the network, and {_RETRY_HINT}."
            )
    return None


def _describe_http_error(error: HfHubHTTPError, repo: str) -> str:
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    status = error.response.status_code
    detail = f"HTTP {status}: {sanitize_message(error.server_message or error.response.reason_phrase)}"
    if _is_oidc_request(error):
        return (
            f"The Hub's OIDC login failed ({detail}). Check HF_OIDC_RESOURCE and the trusted publisher in "
            "the repo's settings, or unset HF_OIDC_RESOURCE to use HF_TOKEN."
        )
    # The Git LFS endpoint reports the limit only in its message.
    if isinstance(error, errors.StorageLimitError) or (status == 403 and "storage" in detail.lower()):
        return (
            f"The storage quota for {repo} is full ({detail}). Delete large files or old revisions, or "
            f"raise the quota, and {_RETRY_HINT}."
        )
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Ask for access at {constants.ENDPOINT}/{repo}. {LOGIN_HINT}, for that account."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{repo} was not found. Check the spelling. If it is a private Hub repo: {LOGIN_HINT}."
    if status == 400 and error.response.url.path.endswith("/validate-yaml"):
        return f"The Hub rejects the metadata at the top of README.md ({detail}). Edit it, and push again."
    if status == 401:
        return f"The Hub does not accept the token ({detail}). {LOGIN_HINT}, which overrides a saved login."
    if status == 403:
        return f"No permission for {repo} ({detail}). Check the name, and the rights of the token."
    if status == 412:
        return f"{repo} changed during the push, so nothing was committed. Review it, and {_RETRY_HINT}."
    if status == 429:
        rate_limit = parse_ratelimit_headers(error.response.headers)
        retry_delay = (
            f"{rate_limit.reset_in_seconds} seconds"
            if rate_limit and not rate_limit.remaining
            else "a few minutes"
        )
        return f"The Hub's rate limit was reached for {repo}. Wait {retry_delay}, and {_RETRY_HINT}."
    if status >= 500:
        return f"The Hub failed on {repo} ({detail}). Wait until it has recovered, and {_RETRY_HINT}."
    return f"The Hub refused a request for {repo} ({detail})."


def _is_oidc_request(error: HfHubHTTPError) -> bool:
    """Return whether the request asked the CI provider for an id token, or the Hub to exchange it."""
    url = error.response.url
    return bool(os.environ.get("HF_OIDC_RESOURCE")) and (
        url.path.endswith("/oauth/token") or "audience" in url.params
    )


def _get_token() -> str:
    from huggingface_hub import get_token

    # With OIDC, `get_token` sends requests, and fails again with the error that is being described.
    with suppress(Exception):
        return get_token() or ""
    return ""


def _is_token_malformed() -> bool:
    return not re.fullmatch(r"[!-~]*", _get_token())


def sanitize_message(message: object) -> str:
    """Return a server or library message as one printable line, with secrets redacted."""
    text = str(message) or type(message).__name__
    for token in filter(None, (_get_token(), os.environ.get("HF_OIDC_ID_TOKEN"))):
        text = text.replace(token, "***")
    text = "".join(char if char.isprintable() else " " for char in _SECRET_PATTERN.sub("***", text))
    return " ".join(text.split())[:300].removesuffix(".")
