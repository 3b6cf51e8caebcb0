"""Mask each message in a chat template, for llama.cpp, which has no normalizers.

The result is a separate file. In the model's own template, the extra code would mislead the programs that
classify a template by its source, as Ollama and vLLM do.
"""

from collections import defaultdict
from collections.abc import Iterator
from importlib.resources import files

from toxprune_surgery.wordlist.matcher import Entry, WordList
from toxprune_surgery.wordlist.normalization import is_word_character

LLAMA_CPP_TEMPLATE_NAME = "llama_cpp.jinja"
# A rule is [whether case matters, the start edge, the end edge, the contexts of exceptions].
_DEFAULT_RULES = [[False, "bounded", "bounded", []]]
_TWO_BYTE_CHARACTERS = "".join(map(chr, range(0x80, 0x800)))


def build_masking_template(template: str, wordlist: WordList, replacement: str) -> str | None:
    """Return `template` preceded by code that masks the messages, or None if the list has a character class.

    llama.cpp's Jinja has no regular expressions, so the code searches for a fixed set of spellings.
    """
    if wordlist.class_entries:
        return None
    exception_contexts: dict[Entry, list[list[str]]] = defaultdict(list)
    for exception in wordlist.exceptions:
        text = exception.surface_form
        for match in wordlist.without_exceptions().find_matches(text):
            context = [_lower_ascii(text[: match.start]), _lower_ascii(text[match.end :])]
            exception_contexts[match.entry].append(context)
    rules_by_form = defaultdict(list)
    for entry in wordlist.text_entries:
        rule = [bool(entry.spelling), *_describe_edges(entry), exception_contexts[entry]]
        for form in set(_iter_forms(entry)) if wordlist.holds(entry.surface_form) else ():
            rules_by_form[form].append(rule)
    forms = sorted(rules_by_form, key=lambda form: (-len(form), form))
    if not forms:
        return template
    # llama-server renders the template many times for each request, so the usual rule is stored only once.
    settings = {
        "forms": "\n".join(forms),
        "default_rules": _DEFAULT_RULES,
        "rules": {form: rules_by_form[form] for form in forms if rules_by_form[form] != _DEFAULT_RULES},
        "replacement": replacement,
        "letters": "".join(filter(is_word_character, _TWO_BYTE_CHARACTERS)),
    }
    assignments = "".join(
        f"{{%- set toxprune_{name} = {_format_literal(value)} -%}}\n" for name, value in settings.items()
    )
    code = files("toxprune_surgery").joinpath("data/mask_messages.jinja").read_text("utf-8")
    return assignments + code.rstrip() + template


def _iter_forms(entry: Entry) -> Iterator[str]:
    """Yield the strings to search for. Only ASCII letters are lowercased in llama.cpp."""
    forms = [entry.surface_form]
    if not entry.spelling:
        cases = (str.lower, str.capitalize, str.title, str.upper)
        forms = [_lower_ascii(case(form)) for form in forms + entry.folded_forms for case in cases]
    for form in forms:
        yield from (form, form.replace(" ", "-"), form.replace("'", "’"))


def _describe_edges(entry: Entry) -> list[str]:
    """Return, for the start and the end, whether a letter beside it cancels or extends the match."""
    return [
        "bounded" if is_bounded else "wildcard" if is_word_character(char) and not entry.is_literal else "any"
        for is_bounded, char in ((entry.bounded_start, entry.stem[0]), (entry.bounded_end, entry.stem[-1]))
    ]


def _lower_ascii(text: str) -> str:
    return text.encode().lower().decode()


def _format_literal(value: object) -> str:
    """Return a Jinja literal. llama.cpp does not support the \\u escapes that JSON would use."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_literal, value))}]"
    if isinstance(value, dict):
        items = (f"{_format_literal(key)}: {_format_literal(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, bool):
        return str(value).lower()
    return "'" + str(value).replace("\\", "\\\\").replace("'", "\\'") + "'"
