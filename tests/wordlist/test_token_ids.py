import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toxprune_surgery import ToxPruneError
from toxprune_surgery.wordlist.token_ids import read_token_ids


def write_and_read(directory, content, suffix="txt"):
    (directory / f"ids.{suffix}").write_text(content, "utf-8")
    return read_token_ids(directory / f"ids.{suffix}")


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("txt", "[700, 31]"),
        ("txt", "# banned\n31  # darn\n\n700\n31\n"),
        ("txt", "31, 700,"),
        ("txt", "31 700"),
        ("txt", "- 31\n- 700\n"),
        ("txt", "{31: -100, 700:-100, 9: 5}"),
        ("txt", '"31": -100,\n"700": -1.5\n9: 2'),
        ("csv", "31,-100\n700,-100\n"),
        ("txt", "31 -100\n700 -100\n"),
        ("txt", "31-inf 700-inf 9+1"),
        ("txt", "bad_words_ids = [[31], [700], [9, 10]]"),
        ("txt", "Token ids:\n31\n700\n"),
        ("csv", "sep=,\nid,bias\n31.0,(100)\n700.0,2.5-\n"),
        ("csv", "token_id\n31\n700\n"),
        ("csv", "token;ID;Bias\ndarn;31;-100\nheck;700;-2,5\nfine;9;0\n"),
        ("json", '{"31": -100, "700": -100, "9": 5}'),
        ("json", '["31", "700"]'),
        ("json", "[[31, -100], [700, false], [9, 1.5]]"),
        ("json", "[[31], [700], [9, 10], []]"),
        ("json", '[{"id": 31, "text": " darn"}, {"id": 700, "bias": -3}]'),
        ("json", '{"eos_token_id": [2], "suppress_tokens": [31], "bad_words_ids": [[700], [8, 9]]}'),
        ("json", '{"suppress_tokens": [31, 700], "begin_suppress_tokens": [9], "bad_words_ids": null}'),
        ("json", '{"sequence_bias": [[[31], -9.0], [[700], -1.0], [[9], 2], [[8, 9], -5.0]]}'),
        ("json", '{"model": "m", "extra_body": {"logit_bias": {"31": -100, "700": -100}}}'),
        ("jsonl", '{"token_id": 31}\n{"token_id": 700}\n'),
        ("yaml", "temperature: 0.7\ncustom_token_bans: 31,700\n"),
        ("yaml", "logit_bias:\n  31: -100\n  700: -.inf\n"),
    ],
)
def test_read_token_ids_parses_layout(tmp_path, suffix, content):
    assert write_and_read(tmp_path, content, suffix) == [31, 700]


def test_read_token_ids_reports_sequences_and_boosted_ids(tmp_path, caplog):
    write_and_read(tmp_path, '{"logit_bias": {"31": -100, "9": 5}, "bad_words_ids": [[7, 8]]}', "json")
    assert "9 (its bias of 5 is not negative), [7, 8] (not one token" in caplog.text


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ("darn\nheck\n", "'darn' is not a token id.*--wordlist"),
        ("[31, -1]", "'-1' is not a token id"),
        ("31\n1.500", "'1.500' is not a token id"),
        ("2,000 31", "'000' is not a token id"),
        ("2,500\n31,250\n", "thousands separator"),
        ("31,5\n700,100\n", "two numbers on each line"),
        ("31-40", "range"),
        ("{31: low}", "bias 'low' is not a number"),
        ('{"eos_token_id": 2}', "none of the keys"),
        ('{"31": 5}', "bans no single token"),
        ("", "bans no single token"),
    ],
)
def test_read_token_ids_error_names_cause(tmp_path, content, error_pattern):
    with pytest.raises(ToxPruneError, match=error_pattern):
        write_and_read(tmp_path, content)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(0, 10**6), st.integers(-100, 100)))
def test_read_token_ids_returns_negatively_biased_ids(tmp_path_factory, biases):
    biases[7] = -100
    expected = sorted(token_id for token_id, bias in biases.items() if bias < 0)
    table = "id,bias\n" + "".join(f"{token_id},{bias}\n" for token_id, bias in biases.items())
    for content in (json.dumps(biases), str(biases), json.dumps(list(biases.items())), table):
        assert write_and_read(tmp_path_factory.getbasetemp(), content) == expected


FRAGMENTS = [*"\n,;:=[]{}\"'#-+. &*!", "31", "0", "id", "logit_bias", "bad_words_ids", "inf", "null"]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.sampled_from(["txt", "csv", "json", "yaml"]))
def test_read_token_ids_returns_ids_or_raises_toxprune_error(tmp_path_factory, content, suffix):
    with contextlib.suppress(ToxPruneError):
        token_ids = write_and_read(tmp_path_factory.getbasetemp(), content, suffix)
        assert all(str(token_id) in content for token_id in token_ids)
