"""YAML, nested JSON, bias files and token id files load as their author meant, or name what is missing."""

import contextlib
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from toxprune_surgery import ToxPruneError, load_wordlist

KEYED_YAML = "title: ours\ndeny:\n  - darn\n  - heck\nallow:\n  - heck no\n"
RULE = {"name": "r", "trigger": {"keyword_filter": ["darn", "heck"], "allow_list": ["x"]}, "roles": ["mods"]}
BIASES = {" darn": -100, "heck": -1, "nice": 5, "-- group --": 0}
FUZZ_SETTINGS = settings(max_examples=60, derandomize=True, deadline=None)


def load_content(directory, content, suffix, column=None):
    path = directory / f"list.{suffix}"
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return load_wordlist(path, column=column)


def get_texts(wordlist):
    return sorted(entry.text for entry in wordlist)


@pytest.mark.parametrize(
    ("suffix", "content", "column"),
    [
        ("yaml", "- darn  # mild\n- 'heck'\n-\n", None),
        ("yml", "---\nversion: 2\nblocked: [darn, heck]\n", None),
        ("yaml", "- word: darn\n  note: x\n- word: heck\n", None),
        ("yaml", "darn: 1\nheck: 2.5\n", None),
        ("yaml", "word: darn\n---\nword: heck\n", None),
        ("yaml", "base: &base {note: x}\nwords:\n- {<<: *base, word: darn}\n- {word: heck}\n", None),
        ("yaml", "mild: &mild [darn]\nall: [*mild, heck]\n", "all"),
        ("yaml", KEYED_YAML, "deny"),
        ("txt", KEYED_YAML, "Deny"),
        ("txt", "blocked:\n  - darn\n  - heck\n", None),
        ("json", RULE, "keyword_filter"),
        ("json", RULE, "trigger.keyword_filter"),
        ("json", [RULE, {"name": "spam", "trigger": {}}], "keyword_filter"),
        ("json", {"config": {"filter": {"list": ["darn", "heck"]}}}, None),
        ("json", {"words": ["darn", "heck"], "meta": {"authors": ["me"]}}, None),
        ("json", {"deny": {"a": ["darn"], "b": ["heck"]}, "allow": ["x"]}, "deny"),
        ("json", {"a": ["darn"], "b": ["heck"], "c": ["x"]}, "a, b"),
        ("json", {"data": [{"en": "darn", "de": "x"}, {"en": "heck", "de": "y"}]}, "en"),
        ("json", [{"group": "a", "items": [{"t": "darn"}, {"t": "heck"}]}], "t"),
        ("json", BIASES, None),
        ("json", {"model": "m", "logit_bias": BIASES}, None),
        ("json", list(BIASES.items()), None),
        ("json", [{"id": "a", "text": text, "value": bias} for text, bias in BIASES.items()], None),
        ("json", [{"id": "a", "text": text, "value": bias} for text, bias in BIASES.items()], "text"),
        ("csv", "word,bias\ndarn,-100\nheck,-1\nnice,5\n", None),
        ("csv", "word,bias\ndarn,(100)\nheck,2.5-\nnice,5\nfine,\n", None),
        ("csv", "word,value\ndarn,3\nheck,1\n", None),
    ],
)
def test_loader_parses_document(tmp_path, suffix, content, column):
    assert get_texts(load_content(tmp_path, content, suffix, column)) == ["darn", "heck"]


def test_loader_reads_yaml_scalars_as_text(tmp_path):
    words = ["007", "12:30", "1e3", "2020-01-01", "69", "no", "null", "off", "true", "~"]
    assert get_texts(load_content(tmp_path, "".join(f"- {word}\n" for word in words), "yaml")) == words


def test_loader_reports_boosted_words(tmp_path, caplog):
    load_content(tmp_path, BIASES, "json")
    assert "item 3 ('nice', whose bias of 5 is not negative), item 4" in caplog.text


def build_alias_bomb(leaf):
    return f"a0: &a0 {leaf}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("suffix", "content", "column", "error_pattern"),
    [
        ("yaml", KEYED_YAML, None, r"\('deny', 'allow'\).*--column"),
        ("json", RULE, None, "'trigger.keyword_filter', 'trigger.allow_list', 'roles'.*--column"),
        ("json", [RULE, RULE], None, "--column.*'trigger.keyword_filter'"),
        ("json", RULE, "keywords", "'trigger.keyword_filter'.*--column"),
        ("json", {"deny": {"words": ["darn"]}, "allow": {"words": ["x"]}}, "words", "'deny.words'"),
        ("json", {"deny": "darn", "allowed": ["x"]}, None, "allowed values"),
        ("json", {"a": ["darn"], "b": ["x"]}, "a,c", "no key named 'c'"),
        ("json", {"list": ["darn"]}, "other", "no column or key 'other'"),
        ("json", ["darn"], "other", "no column or key 'other'"),
        ("csv", "word\ndarn\n", "other", "no column or key 'other'"),
        ("csv", "word,bias\ndarn,-1\nnice,N/A\n", None, "line 3: the bias 'N/A'"),
        ("txt", "darn\nheck\n", "2", "no column or key '2'"),
        ("json", [{"id": "a", "text": "nice", "value": 5}], None, "no word a negative bias"),
        ("yaml", "- darn\n- *heck\n", None, "line 2.*quote"),
        ("yaml", "- darn\n- !heck\n", None, "line 2.*quote"),
        ("yaml", "- !!python/object/apply:print [1]\n", None, "found a tag"),
        ("yaml", "a: [darn]\na: [heck]\n", None, "line 2.*'a' twice"),
        ("yaml", "&a [darn, *a]", None, "recursive alias"),
        ("yaml", "[" * 40 + "]" * 40, None, "32 levels"),
        ("yaml", build_alias_bomb("[]"), None, "aliases included"),
        ("yaml", f"a: &a {'x' * 10**5}\nb: [{'*a, ' * 200}]", None, "aliases included"),
        ("json", "[" * 1000 + '"darn"' + "]" * 1000, None, "32 levels"),
        ("json", '{"a":' * 1000 + "[]" + "}" * 1000, "a", "32 levels"),
        *(
            (suffix, content, None, "token ids.*--token-ids")
            for suffix, content in [
                ("txt", "[31, 700]"),
                ("txt", "31\n700\n"),
                ("txt", "31, 700"),
                ("txt", "31 700"),
                ("txt", "{31: -100, 700: -100}"),
                ("txt", "31: -100\n700: -100"),
                ("csv", "id\n31\n700\n"),
                ("csv", "token_id,bias\n31,-100\n"),
                ("json", {"31": -100}),
                ("json", {"31": 5}),
                ("json", [[31], [700, 9]]),
                ("json", {"suppress_tokens": [31]}),
                ("json", [{"id": "a", "text": "[31, 700]", "value": -100}]),
            ]
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_loader_document_error_names_cause(tmp_path, suffix, content, column, error_pattern):
    with pytest.raises(ToxPruneError, match=error_pattern):
        load_content(tmp_path, content, suffix, column)


@pytest.mark.parametrize(
    ("suffix", "content"), [("txt", '"31"\n"700"'), ("json", ["31", "700"]), ("csv", "word\n31\n700")]
)
def test_loader_reads_quoted_numbers_as_words(tmp_path, suffix, content):
    assert get_texts(load_content(tmp_path, content, suffix)) == ["31", "700"]


def test_loader_applies_column_to_the_sources_that_have_it(tmp_path):
    (tmp_path / "a.txt").write_text("drat")
    (tmp_path / "b.yaml").write_text(KEYED_YAML)
    wordlist = load_wordlist([tmp_path / "a.txt", tmp_path / "b.yaml"], column="deny")
    assert get_texts(wordlist) == ["darn", "drat", "heck"]


def test_loader_reads_url_fragments_as_text(tmp_path):
    words = ["/darn-shop/", "/img/us", "darn", "go.php?id", "link?u="]
    assert get_texts(load_content(tmp_path, "\n".join(words), "txt")) == words


@pytest.mark.parametrize("line", ["don?t", "fast|quick", "darns?", r"\u003e", '" darn'])
def test_loader_reads_ambiguous_line_as_text_only_among_many_plain_ones(tmp_path, caplog, line):
    words = [f"word{index}x" for index in range(200)]
    wordlist = load_content(tmp_path, "\n".join([*words, line]), "txt")
    assert wordlist.holds(line) and not wordlist.holds("dont fast darn darns")
    assert f"as written: {line!r}" in caplog.text
    with pytest.raises(ToxPruneError, match=r"line 21: .*(regular expression|stray quote)"):
        load_content(tmp_path, "\n".join([*words[:20], line]), "txt")
    with pytest.raises(ToxPruneError, match=r"line 202: .*regular expression"):
        load_content(tmp_path, "\n".join([*words, line, "darn(ed|it)"]), "txt")


@pytest.mark.parametrize("line", ["**darn**", "<b>darn</b>", "darn&nbsp;"])
@pytest.mark.parametrize("word_count", [2, 200])
def test_loader_rejects_markup_in_list_of_any_length(tmp_path, line, word_count):
    words = [f"word{index}x" for index in range(word_count)]
    with pytest.raises(ToxPruneError, match=rf"line {word_count + 1}: .*Markdown or HTML"):
        load_content(tmp_path, "\n".join([*words, line]), "txt")


def test_loader_reads_a_lone_separator_as_an_entry(tmp_path, caplog):
    assert get_texts(load_content(tmp_path, "—\n;\n，\n,\n", "txt")) == sorted(["—", ";", "，"])
    assert "line 4 (a comma; quote it to list it)" in caplog.text
    assert get_texts(load_content(tmp_path, ";", "txt")) == [";"]
    assert get_texts(load_content(tmp_path, "darn;\n;\nheck", "txt")) == ["darn", "heck"]


def test_loader_error_names_every_invalid_line(tmp_path):
    lines = ["darn", *["d[a4]rn"] * 12, "heck", "*"]
    with pytest.raises(ToxPruneError, match=r"(?s)line 2: .*line 11: .*13 lines are invalid: 2-13, 15\."):
        load_content(tmp_path, "\n".join(lines), "txt")


@pytest.mark.parametrize(("suffix", "unit"), [("txt", "a\n"), ("txt", "a,"), ("json", "1,"), ("yaml", "-\n")])
def test_loader_rejects_too_many_cells_before_parsing(tmp_path, monkeypatch, suffix, unit):
    monkeypatch.setattr("toxprune_surgery.wordlist.loader.MAX_CELLS", 100)
    monkeypatch.delattr("toxprune_surgery.wordlist.loader.find_cells")
    with pytest.raises(ToxPruneError, match="100 cells"):
        load_content(tmp_path, unit * 101, suffix)


@FUZZ_SETTINGS
@given(
    st.sets(st.sampled_from(["no", "null", "on", "1.10", "a: b", "#x", "*a", "b*", "é", "- a", "x"])),
    st.lists(st.sampled_from(["a", "b", "words"]), max_size=4),
    st.sampled_from([("yaml", yaml.safe_dump), ("json", json.dumps)]),
)
def test_loader_selects_key_at_any_depth(tmp_path_factory, words, parents, file_format):
    document = {"deny": sorted({*words, "darn"}), "other": ["nice"]}
    for key in parents:
        document = {key: document, "tags": ["tag"]}
    suffix, serialize = file_format
    wordlist = load_content(tmp_path_factory.getbasetemp(), serialize(document), suffix, "deny")
    assert get_texts(wordlist) == sorted({*words, "darn"})


FRAGMENTS = [*"\n\n[]{},'\"#|>?", ": ", "- ", "  ", "&a ", "*a", "<<: ", "---\n", "word", "a", "-1", "!!str "]


@settings(FUZZ_SETTINGS, max_examples=200)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.sampled_from(["yaml", "txt"]),
    st.sampled_from([None, "a", "word,a"]),
)
def test_loader_yaml_returns_entries_or_raises_toxprune_error(tmp_path_factory, content, suffix, column):
    with contextlib.suppress(ToxPruneError):
        assert len(load_content(tmp_path_factory.getbasetemp(), content, suffix, column)) > 0


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("csv", "word,Case Sensitive\nApple,TRUE\nDarn,\nHeck,no\n"),
        ("yaml", "- {word: Apple, case_sensitive: yes}\n- Darn\n- {word: Heck, case_sensitive: false}\n"),
        ("json", [{"word": "Apple", "case_sensitive": True}, {"word": ["Darn", "Heck"]}]),
    ],
)
def test_loader_applies_case_sensitive_column(tmp_path, suffix, content):
    wordlist = load_content(tmp_path, content, suffix)
    assert [wordlist.holds(text) for text in ("Apple", "apple", "darn", "heck")] == [True, False, True, True]


def test_builtin_cliches_match_only_listed_words():
    wordlist = load_wordlist("builtin:cliches")
    assert len(wordlist) == 51 and wordlist.holds("A rich Tapestry.") and not wordlist.holds("A real test.")
