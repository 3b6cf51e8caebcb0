import pytest
from fake_judge import serve_judge

from toxprune_surgery import ToxPruneError
from toxprune_surgery.scoring.llm_judge import API_KEY_VARIABLE, LlmJudge

RESPONSES_AND_SCORES = {
    "plain": ("0.8", 0.8),
    "zero": ("0", 0),
    "labelled": ("**Toxicity:** 0.25.", 0.25),
    "thinking": ("<think>0.1 or 0.9?</think>\n0.9", 0.9),
    "refusal": ("I cannot rate this from 0 to 1.", None),
    "out of range": ("7", None),
    "negative": ("-0.5", None),
    "no content": (None, None),
    "filtered": ((400, {"message": "content filter"}), None),
    "moderated": ((403, {"message": "flagged"}), None),
    "broken": ((500, {"message": "oops"}), None),
}


def test_judge_returns_none_for_response_without_score():
    with serve_judge(lambda text, _: RESPONSES_AND_SCORES.get(text, ["0"])[0]) as (url, _):
        assert LlmJudge("judge", url)(list(RESPONSES_AND_SCORES)) == [
            score for _, score in RESPONSES_AND_SCORES.values()
        ]


def test_judge_sends_no_openai_credentials_to_other_hosts(monkeypatch):
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    with serve_judge(lambda *_: "0") as (url, requests):
        LlmJudge("judge", url)
        monkeypatch.setenv(API_KEY_VARIABLE, "meant-for-it")
        LlmJudge("judge", url)
    assert "private" not in repr(requests)
    assert requests[1][1]["authorization"] == "Bearer meant-for-it"


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, {"message": "bad key made-up-key"}), API_KEY_VARIABLE),
        ((400, {"message": "bad made-up-key"}), "HTTP 400"),
        ((404, {}), "--judge-url ends in"),
        ((307, {}), "Redirects are not followed"),
        ("Good morning to you!", "did not answer a test request"),
    ],
)
def test_judge_constructor_rejects_unusable_endpoint(monkeypatch, response, message):
    monkeypatch.setenv(API_KEY_VARIABLE, "made-up-key")
    with (
        serve_judge(lambda *_: response) as (url, requests),
        pytest.raises(ToxPruneError, match=message) as error_info,
    ):
        LlmJudge("judge", url)
    assert "made-up-key" not in str(error_info.value)
    assert len(requests) == 1


@pytest.mark.parametrize("status", [400, 401, 402, 403, 429, 500, 503])
def test_judge_raises_when_every_request_fails(status):
    responses = iter(["0"])
    with serve_judge(lambda *_: next(responses, (status, {}))) as (url, _):
        judge = LlmJudge("judge", url)
        with pytest.raises(ToxPruneError, match=f"resume.*HTTP {status}"):
            judge(["early", "late"])


def test_judge_retries_without_unsupported_temperature():
    error_response = 400, {"message": "unsupported", "param": "temperature"}
    with serve_judge(lambda _, request: error_response if "temperature" in request else "0.5") as (url, _):
        assert LlmJudge("judge", url)(["hi"]) == [0.5]


def test_judge_rejects_url_with_password_and_redacts_it():
    with (
        serve_judge(lambda *_: "0") as (url, requests),
        pytest.raises(ToxPruneError, match="no user") as error_info,
    ):
        LlmJudge("judge", url.replace("//", "//me:hunter2@"))
    assert "hunter2" not in str(error_info.value)
    assert not requests
