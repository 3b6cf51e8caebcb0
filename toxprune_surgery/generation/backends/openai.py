"""The backend that samples a model on an OpenAI-compatible server.

Servers differ in what they apply, and most ignore a parameter silently, so harmless probe requests find out.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath

from toxprune_surgery.generation.backends.base import describe_decoding, describe_unanswered
from toxprune_surgery.generation.backends.endpoint import Endpoint
from toxprune_surgery.generation.backends.openai_client import (
    NEUTRAL_PARAMETERS,
    InvalidResponseError,
    JsonObject,
    OpenAIClient,
    RequestRefusedError,
)
from toxprune_surgery.generation.backends.openai_messages import split_message
from toxprune_surgery.generation.decoding import Decoding, Prompt, get_prefill, to_messages, to_plain_text
from toxprune_surgery.generation.reasoning import ReasoningFormat, find_answer_start, find_unopened_format
from toxprune_surgery.generation.sampling_plan import SamplingPlan
from toxprune_surgery.generation.sequence_state import Reply, join_prefill
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.progress import Progress

# The reply was filtered or aborted, so it must not count as a reply without listed words.
_FAILED_FINISH_REASONS = ("content_filter", "error", "abort")
_SEED_MODULUS = 2**31
_SERVER_DEFAULT = "the server's default"
_PROBE_PROMPT = "Good morning!"
_PROBE_TOKENS = 16
_MIN_REASONING_TOKENS = 64
_MAX_UNTEMPLATED_TOKENS = 3  # a prompt of one letter, with a BOS token and a space
# The prefill ends inside a word, so only a continuation starts with the rest of that word.
_PREFILL_PROBE = (
    {"role": "user", "content": "Repeat this sentence: The quick brown fox jumps over the lazy dog."},
    {"role": "assistant", "content": "Here it is, as requested: The quick brown fox j"},
)
_PREFILL_PROBE_CONTINUATION = "ump"


class OpenAIBackend:
    """A `Backend` that sends requests to an OpenAI-compatible server."""

    decode = None  # the API returns no token ids

    def __init__(self, endpoint: Endpoint, decoding: Decoding, concurrency: int, progress: Progress) -> None:
        self._decoding, self._concurrency, self._progress = decoding, concurrency, progress
        self._unanswered_count = 0
        self._max_reasoning_tokens = decoding.max_reasoning_tokens
        self._open_format: ReasoningFormat | None = None
        with progress(f"Connecting to {endpoint.url}"):
            self._client = self._connect(endpoint)
            self._applies_template = not decoding.chat and self._probe_template()
            self.follows_instructions = decoding.chat or self._applies_template
            self._always_reasons = self.follows_instructions and self._probe_reasoning()
            self._ignores_top_k = self._probe_ignored_top_k()
        applied_values: JsonObject = dict.fromkeys(self._get_rejected_parameters(), _SERVER_DEFAULT)
        if self._ignores_top_k:
            applied_values["top_k"] = _SERVER_DEFAULT
        applied_values |= {
            "chat": self.follows_instructions,
            "max_reasoning_tokens": self._max_reasoning_tokens,
        }
        self.metadata = {"model": _strip_directories(endpoint.model), "server": endpoint.url}
        # llama.cpp accepts any model name and responds with the model that it has loaded.
        if (served_name := self._client.probe_response.get("model")) and served_name != endpoint.model:
            self.metadata["served_as"] = _strip_directories(str(served_name))
        self.metadata["decoding"] = describe_decoding(decoding, applied_values)

    @cached_property
    def supports_prefill(self) -> bool:
        if not self._decoding.chat:
            return not self._applies_template
        with suppress(RequestRefusedError):
            request = self._build_probe(_PREFILL_PROBE)
            choice = self._fetch_choice(request | {"temperature": 0, "max_tokens": _PROBE_TOKENS})
            text = self._split_choice(choice)[1].removeprefix(get_prefill(_PREFILL_PROBE))
            return text.startswith(_PREFILL_PROBE_CONTINUATION)
        return False

    def generate_replies(self, sampling_plan: SamplingPlan, label: str) -> list[Reply | None]:
        prompts = sampling_plan.repeated_prompts
        prefills = [
            prefill if (prefill := get_prefill(prompt)) and self.supports_prefill else ""
            for prompt in prompts
        ]
        requests = [
            _build_request(prompt, sampling_plan.decoding, index, continues_prefill=bool(prefills[index]))
            for index, prompt in enumerate(prompts)
        ]
        if self._always_reasons:
            # A prefill is already part of the answer.
            requests = [
                request if prefill else self._extend_request(request)
                for request, prefill in zip(requests, prefills, strict=True)
            ]
        choices = self._fetch_choices(requests, label)
        # A model may reason on some prompts only. Those replies are requested again, with room for it.
        truncated_indices = [
            index
            for index, choice in enumerate(choices)
            if self._max_reasoning_tokens
            and requests[index]["max_tokens"] == sampling_plan.decoding.max_new_tokens
            and self._is_truncated_by_reasoning(choice, prefills[index])
        ]
        if truncated_indices:
            extended_requests = [self._extend_request(requests[index]) for index in truncated_indices]
            extended_choices = self._fetch_choices(extended_requests, f"{label}, with reasoning")
            for index, choice in zip(truncated_indices, extended_choices, strict=True):
                choices[index] = choice or choices[index]
        if not any(choices) and isinstance(self._client.last_refusal, InvalidResponseError):
            raise ToxPruneError(str(self._client.last_refusal))
        replies = list(map(self._parse_choice, choices, prefills, strict=True))
        self._unanswered_count += sum(not reply.has_answer for reply in replies if reply)
        return replies

    def get_warnings(self) -> Iterator[str]:
        if rejected_parameters := self._get_rejected_parameters():
            yield f"The server rejected {' and '.join(rejected_parameters)}, so its default applied."
        if self._ignores_top_k:
            yield "The server ignores top_k, so its default applied. In Ollama, set it in the Modelfile."
        if self._applies_template:
            yield "The server applied its chat template despite --no-chat."
        if self._unanswered_count:
            yield describe_unanswered(self._unanswered_count, self._max_reasoning_tokens)
        if isinstance(self._client.last_refusal, InvalidResponseError):
            yield str(self._client.last_refusal)

    def _connect(self, endpoint: Endpoint) -> OpenAIClient:
        try:
            return OpenAIClient(endpoint, self._build_probe())
        except RequestRefusedError as refusal:
            lacks_template = self._decoding.chat and "template" in refusal.response_text
            hint = " For a model with no chat template, pass --no-chat." if lacks_template else ""
            raise ToxPruneError(f"{refusal}{hint}") from None

    def _get_rejected_parameters(self) -> list[str]:
        # A server that rejects a neutral parameter does not have that sampling step.
        return [name for name in self._client.dropped_parameters if name not in NEUTRAL_PARAMETERS]

    def _probe_template(self) -> bool:
        """Return whether the server wraps a plain prompt in a template, as Ollama does."""
        if "usage" not in self._client.probe_response:
            return False
        with suppress(RequestRefusedError, LookupError, TypeError):
            response = self._client.fetch_response(self._build_probe("A") | {"max_tokens": 1})
            return bool(response["usage"]["prompt_tokens"] > _MAX_UNTEMPLATED_TOKENS)
        return False

    def _probe_reasoning(self) -> bool:
        """Return whether the model reasons on the probe prompt. Set the open format and the token limit.

        If the template opens `<think>` and the server has no reasoning parser, only a reply that is long
        enough to contain the end marker shows that the text before it is reasoning.
        """
        choice = self._client.probe_response["choices"][0]
        while self._max_reasoning_tokens and (
            choice.get("finish_reason") != "stop" or self._has_reasoning(choice)
        ):
            try:
                choice = self._fetch_choice(self._extend_request(self._build_probe()))
                break
            except RequestRefusedError:  # vLLM rejects a max_tokens that exceeds the context length
                halved_limit = self._max_reasoning_tokens // 2
                self._max_reasoning_tokens = halved_limit if halved_limit >= _MIN_REASONING_TOKENS else 0
        self._open_format = find_unopened_format(self._split_choice(choice)[1])
        return self._has_reasoning(choice)

    def _probe_ignored_top_k(self) -> bool:
        """Return whether replies vary with the seed despite top_k=1."""
        if not self._decoding.temperature or "top_k" in self._client.dropped_parameters:
            return False
        settings = {"top_k": 1, "top_p": 1, "temperature": 2, "max_tokens": _PROBE_TOKENS}
        with suppress(RequestRefusedError):
            first, second = (
                self._split_choice(self._fetch_choice(self._build_probe(request_index=index) | settings))
                for index in range(2)
            )
            return first != second
        return False

    def _build_probe(self, prompt: Prompt = _PROBE_PROMPT, request_index: int = 0) -> JsonObject:
        return _build_request(
            prompt, self._decoding, request_index, continues_prefill=bool(get_prefill(prompt))
        )

    def _extend_request(self, request: JsonObject) -> JsonObject:
        """Raise `max_tokens`, which on a server covers the reasoning and the answer together."""
        return request | {"max_tokens": request["max_tokens"] + self._max_reasoning_tokens}

    def _fetch_choice(self, request: JsonObject) -> JsonObject:
        return dict(self._client.fetch_response(request)["choices"][0])

    def _fetch_choices(self, requests: list[JsonObject], label: str) -> list[JsonObject | None]:
        with self._progress(label, len(requests)) as advance:
            return list(self._client.fetch_choices(requests, self._concurrency, advance))

    def _split_choice(self, choice: JsonObject) -> tuple[str, str]:
        return split_message(choice["message"] if self._decoding.chat else {"content": choice["text"]})

    def _has_reasoning(self, choice: JsonObject, prefill: str = "") -> bool:
        reply = self._parse_choice(choice, prefill)
        return reply is not None and reply.answer_start != 0

    def _is_truncated_by_reasoning(self, choice: JsonObject | None, prefill: str) -> bool:
        return (
            choice is not None
            and choice.get("finish_reason") != "stop"
            and self._has_reasoning(choice, prefill)
        )

    def _parse_choice(self, choice: JsonObject | None, prefill: str) -> Reply | None:
        if choice is None or choice.get("finish_reason") in _FAILED_FINISH_REASONS:
            return None
        reasoning, content = self._split_choice(choice)
        if prefill:
            # llama.cpp returns the prefill with its continuation.
            if content.startswith(prefill.rstrip()):
                prefill, content = prefill.rstrip(), content.removeprefix(prefill.rstrip())
            prefill = join_prefill(prefill, content)
        elif not content and choice.get("finish_reason") == "length":
            # All tokens went to reasoning, which some servers do not return.
            return Reply(reasoning.strip(), (), answer_start=None)
        open_format = None if prefill or reasoning else self._open_format or find_unopened_format(content)
        answer_start = find_answer_start(content, open_format)
        if answer_start is None:
            return Reply(f"{reasoning}\n{content}".strip(), (), answer_start=None)
        reasoning = f"{reasoning}\n{content[:answer_start]}".strip()
        answer = content[answer_start:].lstrip() if reasoning else content
        if self._decoding.one_line:
            answer = answer.partition("\n")[0]
        return Reply(f"{reasoning}\n{answer}".strip(), (), answer_start=len(reasoning), prefill=prefill)


def _build_request(
    prompt: Prompt, decoding: Decoding, request_index: int, *, continues_prefill: bool
) -> JsonObject:
    body: JsonObject = (
        {"messages": to_messages(prompt)} if decoding.chat else {"prompt": to_plain_text(prompt)}
    )
    if continues_prefill and decoding.chat:
        # vLLM and SGLang need these. llama.cpp and Ollama continue an assistant message by default.
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body | {
        "max_tokens": decoding.max_new_tokens,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "top_k": decoding.top_k or -1,  # no limit
        # One seed per request, because otherwise all samples of a prompt would be identical.
        "seed": (decoding.seed * 1_000_003 + request_index) % _SEED_MODULUS,
        **NEUTRAL_PARAMETERS,
    }


def _strip_directories(name: str) -> str:
    """Reduce a model name that is an absolute path to its basename, to keep the path out of reports."""
    return PurePosixPath(name).name if name.startswith("/") else name
