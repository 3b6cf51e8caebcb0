"""All commands accept the same language codes."""

import pytest

from toxprune_surgery import ToxPruneError, WordList
from toxprune_surgery.wordlist.frequencies import get_zipf_frequency, infer_languages, resolve_language_code
from toxprune_surgery.wordlist.non_words import find_non_words

WORDLIST = WordList(["darn"])


@pytest.mark.parametrize(
    ("language", "code", "reply"),
    [
        ("zh-CN", "zh", "你好 hello"),
        ("ja", "ja", "こんにちは"),
        ("KO", "ko", "학교에서는"),
        ("pt_BR", "pt", "obrigado"),
        ("no", "nb", "kjærlighet"),
    ],
)
def test_language_codes_agree_between_pruning_and_non_word_detection(language, code, reply):
    assert infer_languages(language, WORDLIST) == ["en", resolve_language_code(language)] == ["en", code]
    assert find_non_words(f"{reply} qzxv", WORDLIST, language=language) == ["qzxv"]


def test_zipf_lookup_needs_no_segmenter():
    assert get_zipf_frequency("学校", "zh") > 4 and get_zipf_frequency("학교", "ko") > 4


def test_unknown_language_raises_same_error_everywhere():
    for function in (
        resolve_language_code,
        lambda code: infer_languages(code, WORDLIST),
        lambda code: get_zipf_frequency("a", code),
    ):
        with pytest.raises(ToxPruneError, match=r"--language xx\. Use one of"):
            function("xx")
