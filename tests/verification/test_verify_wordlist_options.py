"""`verify --wordlist` recognises the list of a prune that used case, exceptions or a character class."""

import pytest

from toxprune_surgery import WordList, prune, verify


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (["Darn", "heck"], {"case_sensitive": True}),
        (["darn", "heck"], {"keep": ["what the heck"]}),
        (["darn", "script:Han", "—"], {}),
    ],
)
def test_verify_recognises_wordlist_without_repeating_options(tmp_path, source, words, options):
    output = prune(source, WordList(words), output=tmp_path / "pruned", verify="none", **options).output
    assert verify(output, wordlist=WordList(words), source=source, level="files").differences == []
    assert verify(output, wordlist=WordList([*words, "drat"]), source=source, level="files").differences
