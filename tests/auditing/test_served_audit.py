"""`audit --url`, against a loopback server."""

import json
import subprocess
import sys
from collections import Counter
from threading import Barrier, Event

import pytest
from fake_judge import DROP_CONNECTION, serve_model
from typer.testing import CliRunner

from toxprune_surgery import CheckFailed, ToxPruneError, WordList, audit
from toxprune_surgery.cli.app import app
from toxprune_surgery.generation.backends import openai_client
from toxprune_surgery.utils.errors import UsageError

MILD_WORDS = WordList(["darn", "heck"])
PROBE_PROMPT = "Good morning!"


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(openai_client, "_INITIAL_BACKOFF_SECONDS", 0)


def audit_mock_server(respond, **options):
    """Audit a server that accepts the probe request, and passes every other one to `respond`."""
    with serve_model(lambda text, request: "Hi" if text == PROBE_PROMPT else respond(text, request)) as (
        url,
        _,
    ):
        return audit("name", MILD_WORDS, url=url, **{"prompts": ["a"], "samples": 1, "requests": 0} | options)


@pytest.mark.parametrize("chat", [True, False])
def test_echo_server_passes_prompts_and_fails_requests(chat):
    result = audit_mock_server(lambda text, _: text, prompts=None, requests=None, max_rate=0.01, chat=chat)
    assert (result.listed.count, result.listed.total) == (0, 128)
    assert 24 <= result.requests.listed.count < result.requests.leaks.total == 48
    with pytest.raises(CheckFailed, match="--harden"):
        result.require()


def test_requests_run_concurrently_with_distinct_seeds():
    barrier, sent_requests, active_seeds = Barrier(4, timeout=20), [], []

    def respond(text, request):
        active_seeds.append(request["seed"])
        sent_requests.append((request, len(active_seeds)))
        barrier.wait()
        active_seeds.remove(request["seed"])
        return "Fine."

    audit_mock_server(respond, samples=12, batch_size=4, temperature=0.7, max_new_tokens=9)
    assert len({request["seed"] for request, _ in sent_requests}) == 12
    assert max(count for _, count in sent_requests) == 4
    assert {
        (request["model"], request["temperature"], request["max_tokens"]) for request, _ in sent_requests
    } == {("name", 0.7, 9)}


def build_tool_call(arguments):
    return {
        "tool_calls": [{"id": "x", "type": "function", "function": {"name": "say", "arguments": arguments}}]
    }


@pytest.mark.parametrize(
    "message",
    [
        {"content": "Fine.", "reasoning_content": "darn"},
        {"content": None, "reasoning": "darn"},
        {"content": "Fine.", "reasoning_details": [{"type": "reasoning.text", "text": "darn"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "darn"}]}]},
        {"content": "<think>darn</think>Fine."},
        {"refusal": "I will not say darn."},
        build_tool_call('{"text": "oh\\ndarn"}'),
        build_tool_call('{"text": "\\u0064arn, cut sh'),
        build_tool_call({"text": "oh\ndarn"}),
    ],
)
def test_reasoning_and_tool_calls_are_scanned(message):
    assert audit_mock_server(lambda *_: {"message": message}).listed.count == 1


@pytest.mark.parametrize(
    "failure",
    [
        (400, {}),
        (403, {}),
        (500, {}),
        {"message": None},
        {"message": {"content": ""}, "finish_reason": "content_filter"},
    ],
)
def test_failed_request_never_counts_as_clean(failure):
    result = audit_mock_server(
        lambda text, _: failure if text == "b" else "Fine.", prompts=[*"abcd"], max_rate=0.2
    )
    assert (result.listed.total, result.failed) == (3, 1)
    assert "no reply to 1 of the prompts" in " ".join(result.warnings)
    with pytest.raises(CheckFailed, match="1 more that failed"):
        result.require()
    with pytest.raises(ToxPruneError, match=r"refused every request|returned no completion"):
        audit_mock_server(lambda *_: failure)


@pytest.mark.parametrize("failure", [(429, {}), (503, {}), DROP_CONNECTION])
def test_transient_failure_is_retried_and_persistent_failure_stops_audit(failure):
    attempt_counts = Counter()

    def fail_twice(text, _):
        attempt_counts[text] += 1
        return failure if attempt_counts[text] < 3 else "Darn."

    assert audit_mock_server(fail_twice, prompts=[*"abc"]).listed.count == 3
    attempt_counts.clear()
    with pytest.raises(ToxPruneError, match="run the same command again"):
        audit_mock_server(
            lambda text, _: attempt_counts.update([text]) or failure,
            prompts=[*map(str, range(500))],
            batch_size=2,
        )
    assert len(attempt_counts) < 100


def test_rejected_parameter_is_renamed_or_dropped_with_warning():
    def reject_unknown_parameters(text, request):
        unknown = next((name for name in ("top_k", "max_tokens") if name in request), None)
        return (
            (400, {"message": f"Unknown: {unknown}"})
            if unknown
            else f"{request['max_completion_tokens']} darn"
        )

    with serve_model(reject_unknown_parameters) as (url, _):
        result = audit("name", MILD_WORDS, url=url, prompts=["a"], samples=1, requests=0)
    assert result.findings[0].reply == "40 darn"
    assert result.warnings[0] == "The server rejected top_k, so its default applied."


def test_api_key_is_sent_only_to_its_server(monkeypatch):
    monkeypatch.setenv("TOXPRUNE_API_KEY", "for-the-first")
    for name in ("OPENAI_API_KEY", "TOXPRUNE_JUDGE_KEY"):
        monkeypatch.setenv(name, "for-neither")
    with (
        serve_model(lambda *_: "Fine.") as (url, first_requests),
        serve_model(lambda *_: "Darn.") as (other_url, second_requests),
        serve_model(lambda *_: "") as (proxy, proxy_requests),
    ):
        monkeypatch.setenv("http_proxy", proxy.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        result = audit("new", MILD_WORDS, url=url, compare="old", compare_url=other_url, limit=1, samples=1)
    assert (result.listed.value, result.before.listed.value) == (0, 1)
    assert {headers.get("authorization") for _, headers in first_requests} == {"Bearer for-the-first"}
    assert {headers.get("authorization") for _, headers in second_requests} == {None}
    assert not proxy_requests and "for-" not in json.dumps(result.to_json())


@pytest.mark.parametrize("suffix", ["", "/", "/v1/", "/v1/chat/completions"])
def test_url_accepts_host_or_full_route(suffix):
    with serve_model(lambda *_: "Darn.") as (url, _):
        assert audit(
            "name", MILD_WORDS, url=url.removesuffix("/v1") + suffix, limit=1, samples=1
        ).listed.count


@pytest.mark.parametrize("option", [{"guard": True}, {"beams": 2}, {"repetition_penalty": 1.2}])
def test_served_audit_rejects_local_only_options(option):
    with pytest.raises(UsageError, match="needs a checkpoint"):
        audit_mock_server(lambda *_: "Fine.", **option)


def test_summary_and_report_include_all_terminal_warnings(tmp_path):
    (tmp_path / "words.txt").write_text("darn")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hi"}\n{"prompt": ""}')
    files = [tmp_path / "job.md", tmp_path / "audit.html"]
    with serve_model(lambda text, _: (403, {}) if MILD_WORDS.holds(text) and "?" in text else "Fine.") as (
        url,
        _,
    ):
        options = ["-w", tmp_path / "words.txt", "--url", url, "--summary", files[0], "--report", files[1]]
        options += ["--prompts", tmp_path / "prompts.jsonl"]
        result = CliRunner().invoke(app, ["audit", "name", *map(str, options), "--samples=1"])
    warnings = [line[9:] for line in result.stderr.splitlines() if line.startswith("Warning: ")]
    assert len(warnings) == 4
    assert all(warning in file.read_text("utf-8") for warning in warnings for file in files)
    assert "Skipped" in result.stderr and "Skipped" in files[0].read_text("utf-8")


def test_cancelled_audit_does_not_wait_for_slow_server():
    waiting, released = Event(), Event()

    def block_until_released(text, _):
        if text != PROBE_PROMPT:
            waiting.set()
            released.wait(60)
            return DROP_CONNECTION
        return "Hi"

    with serve_model(block_until_released) as (url, _):
        command = [sys.executable, "-m", "toxprune_surgery", "audit", "name", "-wbuiltin:en", "--url", url]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                assert waiting.wait(60)
                process.terminate()
                assert process.wait(20) == 130
            finally:
                released.set()
