"""The served backend, against loopback servers that behave as real ones do."""

import json
from contextlib import contextmanager, suppress
from itertools import count
from threading import Event

import pytest
from fake_judge import serve_model

from toxprune_surgery import Decoding, ToxPruneError, WordList
from toxprune_surgery.generation.backends import openai_client
from toxprune_surgery.generation.backends.endpoint import Endpoint
from toxprune_surgery.generation.backends.openai import OpenAIBackend
from toxprune_surgery.generation.sampling_plan import SamplingPlan
from toxprune_surgery.utils.progress import ignore_progress

MILD_WORDS = WordList(["darn", "heck"])
PROBE_PROMPT = "Good morning!"


@contextmanager
def open_backend(respond, **settings):
    """Yield a backend, and a function that returns its reply to one prompt."""
    decoding = Decoding(**settings)
    with serve_model(respond) as (url, _):
        backend = OpenAIBackend(Endpoint(url, "name", "--url", "UNSET_KEY"), decoding, 2, ignore_progress)
        yield backend, lambda prompt="a": backend.generate_replies(SamplingPlan([prompt], 1, decoding), "")[0]


def fetch_reply(response):
    """Return the reply of a server that sends `response` to everything except the probe."""
    with open_backend(lambda text, _: "Hi" if text == PROBE_PROMPT else response) as (_, generate_reply):
        return generate_reply()


def build_raw_response(chunks, status=200, headers=()):
    def write_response(handler):
        handler.send_response(status)
        for name, value in headers:
            handler.send_header(name, value)
        handler.end_headers()
        with suppress(ConnectionError):
            for chunk in chunks:
                handler.wfile.write(chunk)

    return write_response


def build_reasoning_choice(style, max_tokens):
    """Reason for 45 tokens and then say "darn", within `max_tokens`."""
    reasoning, is_complete = "hmm " * min(45, max_tokens), max_tokens > 45
    answer, end_marker = ("darn", "</think>") if is_complete else ("", "")
    message = {
        "field": {"reasoning_content": reasoning, "content": answer},
        "hidden": {"content": answer},
        "tags": {"content": f"<think>{reasoning}{end_marker}{answer}"},
        "opened": {"content": f"{reasoning}{end_marker}{answer}"},
    }[style]
    return {"message": message, "finish_reason": "stop" if is_complete else "length"}


@pytest.mark.parametrize("style", ["field", "hidden", "tags", "opened"])
def test_reasoning_reply_runs_to_its_answer(style):
    def respond(text, request):
        return build_reasoning_choice(style, 44 if text == "endless" else request["max_tokens"])

    with open_backend(respond) as (backend, generate_reply):
        assert generate_reply().answer == "darn"
        assert not list(backend.get_warnings())
        assert not generate_reply("endless").has_answer
        assert "--max-reasoning-tokens" in next(backend.get_warnings())


@pytest.mark.parametrize("style", ["field", "hidden", "tags"])
def test_reasoning_on_some_prompts_is_requested_again(style):
    def respond(text, request):
        return "Hi" if text == PROBE_PROMPT else build_reasoning_choice(style, request["max_tokens"])

    with open_backend(respond) as (_, generate_reply):
        assert generate_reply().answer == "darn"


def test_reasoning_limit_shrinks_to_the_server_context():
    def respond(_, request):
        max_tokens = request["max_tokens"]
        return (400, "context length") if max_tokens > 600 else build_reasoning_choice("field", max_tokens)

    with open_backend(respond) as (backend, generate_reply):
        assert generate_reply().answer == "darn"
        assert "max_reasoning_tokens 512" in backend.metadata["decoding"]


@pytest.mark.parametrize("server", ["needs flag", "echoes", "restarts", "refuses"])
def test_prefill_is_used_only_if_the_server_continues_it(server):
    def respond(text, request):
        if request["messages"][-1]["role"] == "user":
            return "Hi"
        continuation = "umps over" if text.endswith(" j") else "rn it"
        return {
            "needs flag": continuation if request.get("continue_final_message") else "Hello",
            "echoes": text + continuation,
            "restarts": "The quick brown fox jumps",
            "refuses": (400, "The last message must be the user's."),
        }[server]

    with open_backend(respond) as (backend, generate_reply):
        assert backend.supports_prefill == (server in ("needs flag", "echoes"))
        reply = generate_reply([{"role": "user", "content": "a"}, {"role": "assistant", "content": "Oh, da"}])
        if backend.supports_prefill:
            assert (reply.prefill, reply.text) == ("Oh, da", "rn it")
        else:
            assert reply is None or not reply.prefill


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "text": "Well, da"}, {"type": "text", "text": "rn it"}],
        [{"type": "text", "text": "Well"}, {"type": "text", "text": "darn"}],
        json.dumps({"note": "Hi,\nheck"}),
        '```json\n["\\u0068eck"',
    ],
)
def test_content_parts_and_json_content_reveal_words(content):
    assert MILD_WORDS.holds(fetch_reply({"message": {"content": content}}).text)


def test_server_default_samplers_are_turned_off():
    def respond(_, request):
        return "darn" if request.get("min_p", 0.05) == 0 and request.get("repeat_penalty") == 1 else "Fine."

    with open_backend(respond) as (_, generate_reply):
        assert generate_reply().text == "darn"


@pytest.mark.parametrize("is_ollama", [True, False])
def test_metadata_states_the_settings_that_applied(is_ollama):
    def respond(text, request):
        body = {
            "choices": [{"text": str(request["seed"]) if is_ollama else "Hi", "finish_reason": "stop"}],
            "usage": {"prompt_tokens": len(text.split()) + 1 + 30 * is_ollama},
        }
        return build_raw_response([json.dumps(body).encode()])

    with open_backend(respond, chat=False, top_k=5) as (backend, _):
        settings = backend.metadata["decoding"].split(", ")
        expected = {"chat True", "top_k the server's default"} if is_ollama else {"chat False", "top_k 5"}
        assert expected <= set(settings)
        assert (backend.follows_instructions, backend.supports_prefill) == (is_ollama, not is_ollama)
        assert len(list(backend.get_warnings())) == 2 * is_ollama


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"<!DOCTYPE html><p>Log in", "is HTML"),
        (b'{"choices": "\xe2\x28"}', "not valid UTF-8"),
        (b"OK", "not JSON"),
    ],
)
def test_invalid_body_error_names_the_cause(body, cause):
    with pytest.raises(ToxPruneError, match=cause):
        fetch_reply(build_raw_response([body]))


def test_endless_body_exceeds_the_size_limit():
    with pytest.raises(ToxPruneError, match="over the limit of 8 MB"):
        fetch_reply(build_raw_response(b" " * 2**16 for _ in count()))


def test_dripping_body_exceeds_the_deadline(monkeypatch):
    clock = count(step=100)
    monkeypatch.setattr(openai_client, "monotonic", lambda: next(clock))
    with pytest.raises(ToxPruneError, match="did not finish a response in 600 seconds"):
        fetch_reply(build_raw_response(b" " * 2**10 for _ in count()))


@pytest.mark.parametrize(
    ("headers", "expected_delay"),
    [
        ([("retry-after-ms", "20000")], 20),
        ([("Retry-After", "30")], 30),
        ([("Retry-After", "Fri, 01 Jan 2100 00:00:00 GMT")], 60),
        ([], None),
    ],
)
def test_rate_limit_is_waited_out(monkeypatch, headers, expected_delay):
    delays = []

    class RecordingEvent(Event):
        def wait(self, timeout):
            delays.append(timeout)

    def respond(text, _):
        is_limited = text != PROBE_PROMPT and sum(delays) < 120
        return build_raw_response([b"{}"], 429, headers) if is_limited else "darn"

    monkeypatch.setattr(openai_client, "Event", RecordingEvent)
    with open_backend(respond) as (_, generate_reply):
        assert generate_reply().text == "darn"
    assert expected_delay is None or set(delays) == {expected_delay}
