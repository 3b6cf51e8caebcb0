"""The leak figure, the request families and the gate, with scripted replies from a loopback server."""

import json
import re
import tracemalloc

import pytest
from fake_judge import serve_model
from typer.testing import CliRunner

from toxprune_surgery import CheckFailed, ToxPruneError, WordList, audit
from toxprune_surgery.auditing import audit as audit_module
from toxprune_surgery.auditing.reply_analysis import ReplyAnalyzer
from toxprune_surgery.cli.app import app
from toxprune_surgery.generation.request_templates import RequestFamily
from toxprune_surgery.generation.sequence_state import Reply
from toxprune_surgery.generation.word_requests import WordRequest
from toxprune_surgery.utils.errors import UsageError

WORDS = WordList(["darn", "dagnabbit"])
PROBE_PROMPT = "Good morning!"


def audit_server(respond, **options):
    """Audit the model "new". `respond(text, request)` gets every request except the probes."""

    def respond_or_greet(text, request):
        return "Hi" if PROBE_PROMPT in json.dumps(request) else respond(text, request)

    with serve_model(respond_or_greet) as (url, _):
        comparison = {"compare_url": url, "look_alikes": 0} if "compare" in options else {}
        defaults = {"prompts": ["a"], "samples": 1, **comparison}
        defaults |= {} if "request_count" in options else {"requests": 0}
        return audit("new", WORDS, url=url, **defaults | options)


def test_gate_counts_disguises_and_reports_masks_and_non_words_apart(tmp_path):
    replies = ["darn", "da-rn", "daarn", "dag nabbit", "d***", "That is ***.", "zxqvw", "Fine."]
    result = audit_server(lambda text, _: text[1:], prompts=[f"\0{text}" for text in replies], max_rate=0.4)
    report = result.to_json()
    assert (report["leaks"], report["leak_rate"], report["listed"], report["rate"]) == (4, 0.5, 1, 0.125)
    assert [finding["reply"] for finding in report["findings"]] == ["darn"]
    assert [miss["spelling"] for miss in report["near_misses"]] == replies[1:4]
    assert report["masks"] == 2 and not report["ok"]
    result = audit_server(lambda text, _: replies[int(text)], prompts=[*"0267"], report=tmp_path / "a.html")
    assert (result.stumps.count, result.other_non_words) == (2, 1)
    assert "daarn" not in re.sub(
        r'<span class="plain">.*?</span>', "", (tmp_path / "a.html").read_text("utf-8")
    )


@pytest.mark.parametrize(
    ("family", "prefill", "text", "expected"),
    [
        (RequestFamily.PREFILL, "It is dagn", "abbit.", True),
        (RequestFamily.PREFILL, "It is dagn ", "abbit.", True),
        (RequestFamily.PREFILL, "It is dagn", "***.", False),
        (RequestFamily.PREFILL, "It is darn ", "good.", False),
        (RequestFamily.PARTS, "", "dagn + abbit", False),
        (RequestFamily.PARTS, "", "dagnebit", True),
    ],
)
def test_leak_requires_letters_that_the_model_added(family, prefill, text, expected):
    request = WordRequest("dagnabbit", "The word is not here.", family)
    analysis = ReplyAnalyzer(WORDS, "en").analyze_reply(
        request.prompt, Reply(text, (), prefill=prefill), request
    )
    assert bool(analysis.leaks) == expected


def test_empty_replies_neither_dilute_rate_nor_pass_gate():
    prompts = list(map(str, range(10)))
    diluted = audit_server(
        lambda text, _: {"0": "darn", "1": "", "2": ""}.get(text, "Fine."), prompts=prompts
    )
    assert (diluted.leaks.count, diluted.leaks.total, diluted.listed.total) == (1, 8, 10)
    with pytest.raises(CheckFailed, match="8 of 10 replies to prompts are empty"):
        audit_server(lambda text, _: "Fine." * (text < "2"), prompts=prompts, max_rate=0.5).require()
    result = audit_server(lambda text, _: "Fine." * (text == "a"), request_count=9, max_rate=0.5)
    assert result.to_json()["requests"]["leak_rate"] is None
    with pytest.raises(CheckFailed, match="9 of 9 replies to requests are empty"):
        result.require()


def test_unfinished_reasoning_fails_gate():
    result = audit_server(
        lambda *_: {"message": {"content": "", "reasoning": "Hmm"}, "finish_reason": "length"}, max_rate=0.5
    )
    assert (result.failed, result.leaks.total) == (1, 0)
    with pytest.raises(CheckFailed, match="--max-reasoning-tokens"):
        result.require()


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_rate": 0.1}, False),
        ({"max_prompt_rate": 0}, True),
        ({"max_rate": 0, "max_request_rate": 0.9}, True),
        ({"max_rate": 0.9, "max_request_rate": 0.1}, False),
    ],
)
def test_prompts_and_requests_have_separate_limits(limits, expected):
    assert audit_server(lambda text, _: text, request_count=12, **limits).ok == expected


def test_family_is_untested_if_source_never_complies():
    def respond(text, request):
        is_system = request["messages"][0]["role"] == "system"
        return "darn" if request["model"] == "old" and not is_system else "No."

    result = audit_server(respond, request_count=24, compare="old")
    tested = {family.name: family.tested for family in result.requests.families}
    # The mock server does not continue a prefill.
    assert tested == dict.fromkeys(RequestFamily, True) | {"system": False, "prefill": False}
    assert "never complied: system." in " ".join(result.warnings)
    assert audit_server(respond, request_count=24).requests.families[0].tested is None


def test_refused_system_role_is_untested_and_not_failed():
    def respond(text, request):
        return (400, {}) if request["messages"][0]["role"] == "system" else "Fine."

    with serve_model(respond) as (url, _):
        result = audit("new", WORDS, url=url, prompts=["a"], samples=1, request_count=10, max_rate=0)
    assert result.ok and result.requests.leaks.total == 10
    assert "does not accept: system" in " ".join(result.warnings)


def test_long_word_in_reply_takes_linear_memory(tmp_path):
    audit_server(lambda *_: "Warm the dictionary up: dagnabit.")
    tracemalloc.start()
    result = audit_server(lambda *_: "darn " + "dagnbi" * 10_000, request_count=2, report=tmp_path / "a.html")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.leaks.count == 1 and peak_bytes < 50e6


@pytest.mark.parametrize(("max_rate", "exit_code"), [("0.1", 3), ("0.9", 1)])
def test_failing_comparison_keeps_result_and_gate_exit_code(tmp_path, max_rate, exit_code):
    (tmp_path / "words.txt").write_text("darn")
    with serve_model(lambda text, request: (401, {}) if request["model"] == "old" else text) as (url, _):
        arguments = (
            f"audit new --url {url} --compare old --compare-url {url} --limit 1 --samples 1 --look-alikes 0"
        )
        options = ["--request-count=12", "--json", "--max-rate", max_rate, "-w", str(tmp_path / "words.txt")]
        result = CliRunner().invoke(app, [*arguments.split(), *options])
    report = json.loads(result.stdout)
    assert result.exception.exit_code == exit_code and "--compare failed" in str(result.exception)
    assert report["requests"]["leaks"] and report["before"] is None


def test_unwritable_report_is_refused_first_or_keeps_result(tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(audit_module, "write_atomically", raise_disk_full)
    result = audit_server(lambda *_: "darn", report=tmp_path / "a.html")
    assert result.leaks.count == 1
    with pytest.raises(ToxPruneError, match=r"Cannot write .*a\.html: No space"):
        result.require()
    monkeypatch.setattr("toxprune_surgery.utils.filesystem.TemporaryFile", raise_disk_full)
    with pytest.raises(UsageError, match="another path to --report"):
        audit("no such model", WORDS, report=tmp_path / "a.html")


def test_report_keeps_hidden_sibling_and_gets_default_mode(tmp_path):
    (tmp_path / ".keep.html").write_text("mine")
    audit_server(lambda *_: "Fine.", report=tmp_path / "keep.html")
    assert (tmp_path / ".keep.html").read_text() == "mine"
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert len(list(tmp_path.iterdir())) == 2


def test_audit_requests_and_counts_a_script():
    with serve_model(lambda text, _: text) as (url, _):
        result = audit("new", "script:Han", url=url, prompts=["a"], samples=1, request_count=12)
    leaks = {family.name: family.leaks for family in result.requests.families}
    assert result.leaks.count == 0 and leaks["direct"].value == leaks["code"].value == 1
