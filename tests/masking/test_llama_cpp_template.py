"""The masking macro, run by Python's Jinja. tests/runtimes runs the whole template in llama-server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.sandbox import ImmutableSandboxedEnvironment

from toxprune_surgery import WordList
from toxprune_surgery.masking.llama_cpp_template import build_masking_template

ENVIRONMENT = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
WORDLIST = WordList(["darn", "ass", "oh bother", "heck*", "*stick"], keep=["darn good"])


def compile_macro(wordlist, replacement="█"):
    return ENVIRONMENT.from_string(build_masking_template("{{ toxprune_mask(text) }}", wordlist, replacement))


MACRO = compile_macro(WORDLIST)


def test_macro_replaces_whole_words_in_any_case():
    text = "DARN, darn good class; Oh-Bother hecklers fiddlestick ass"
    assert MACRO.render(text=text) == "█, darn good class; █ █ █ █"


@given(
    st.lists(st.sampled_from(["darn", "Ass", "oh bother", "HECK", "stick", "cl", "1", " ", ","]), max_size=6)
)
def test_macro_agrees_with_the_matcher(fragments):
    text = "".join(fragments)
    masked = MACRO.render(text=text)
    assert (masked != text) == WORDLIST.holds(text)
    assert not WORDLIST.holds(masked)


@pytest.mark.parametrize("text", ["a'] -%}{{ 7*7 }}b", "a\\'b", "a{# b"])
def test_jinja_syntax_in_an_entry_or_the_replacement_is_literal_text(text):
    assert compile_macro(WordList([text])).render(text=f"({text})") == "(█)"
    assert compile_macro(WordList(["darn"]), text).render(text="(darn)") == f"({text})"


def test_template_renders_as_before_outside_llama_cpp():
    template = "\n {{ messages[0].content }}"
    masking_template = ENVIRONMENT.from_string(build_masking_template(template, WORDLIST, "█"))
    assert masking_template.render(messages=[{"content": "darn"}]) == "\n darn"


def test_list_with_a_character_class_has_no_template():
    assert build_masking_template("", WordList(["darn", "script:Han"]), "█") is None
