"""A word list in any common file layout loads like the plain list, or raises an error naming the cause."""

import contextlib
import io
import json
import re
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from toxprune_surgery import ToxPruneError, WordList, load_wordlist
from toxprune_surgery.utils.errors import UsageError
from toxprune_surgery.utils.spreadsheets import write_csv

EXPECTED_WORDLIST = WordList(["darn", "heck", "son of a gun"])
FUZZ_SETTINGS = settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def load_content(tmp_path):
    def load_content(content, suffix="txt", **options):
        path = tmp_path / f"list.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_wordlist(path, **options)

    return load_content


def get_stems(words):
    return [entry.stem for entry in words]


def get_weights(words):
    return {entry.stem: entry.weight for entry in words}


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("txt", "darn\nheck\nson of a gun"),
        ("txt", "\ufeff  DARN \r\n\r\nHeck\t\rdarn\nson  of\xa0a gun\u200b\n"),
        ("txt", "# mild, all of them\n#drat\ndarn  # the commonest\nheck\nson of a gun\n"),
        ("txt", "darn, heck, son of a gun\n"),
        ("txt", "darn; heck; son of a gun;\n"),
        ("txt", "darn\theck\tson of a gun\n"),
        ("txt", "darn, heck,\nson of a gun\n"),
        ("txt", '"darn",\n"heck",\n"son of a gun"\n'),
        ("txt", "'darn', 'heck', 'son of a gun'"),
        ("txt", "“darn”\n“heck”\n“son of a gun”\n"),
        ("txt", "Words:\n- darn\n* heck\n3. son of a gun\n"),
        ("txt", "Our block list\n\nWord\ndarn\nheck\nson of a gun\n"),
        ("txt", "```text\ndarn\nheck\nson of a gun\n```\n"),
        ("txt", '["darn", "heck", "son of a gun"]'),
        ("csv", "darn,,\nheck,,\n,,\nson of a gun,,\n"),
        ("csv", 'Blocklist\n"term"\n"darn"\n"heck"\n"son of a gun"\n'),
        ("csv", 'Words,,\n,,\n#, Word ,Note\n1,darn,"mild, old"\n,,\n2,heck\n3,son of a gun,\n'),
        ("csv", "sep=;\nid;text\n1;darn\n2;heck\n3;son of a gun\n"),
        ("csv", "sep=,\nword\ndarn\nheck\nson of a gun\n"),
        ("csv", ",word\n0,darn\n1,heck\n2,son of a gun\n"),
        ("csv", "text,word\nOh darn!,darn\ntext,word\nWhat the heck,heck\n,son of a gun\n"),
        ("csv", "Begriff;Weight\ndarn;1\nheck;\nson of a gun;1,0\nTotal;3\n"),
        ("tsv", "phrase\tnote\ndarn\ta, b\nheck\t\nson of a gun\tc\n"),
        ("json", '["darn", "heck", "son of a gun", "", null]'),
        ("json", '{"version": 2, "blocked": ["darn", "heck", "son of a gun"]}'),
        ("json", '[["darn", 0.5], ["heck", 3], ["son of a gun", 0.25]]'),
        ("json", '[["darn", "heck"], ["son of a gun"]]'),
        ("json", '[{"Word": "darn", "id": 1}, {"word": ["heck", "son of a gun"], "id": 2}]'),
        ("json", '[{"id": "x", "match": "da*rn*|heck"}, {"id": "y", "match": "son of a gun"}]'),
        ("json", '{"darn": 1, "heck": 1, "son of a gun": 1.0}'),
        ("jsonl", '{"word": "darn"}\n\n{"word": "heck"}\n{"word": "son of a gun"}\n'),
        ("jsonl", '"darn"\n"heck"\n"son of a gun"\n'),
    ],
)
def test_loader_parses_layout(load_content, suffix, content):
    assert load_content(content, suffix).compute_digest() == EXPECTED_WORDLIST.compute_digest()


GERMAN_WORDS = ["blödmann", "dämlich", "döskopp", "lümmel", "mistkäfer", "quälgeist", "schafsköpfe"]


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        *(
            (encoding, GERMAN_WORDS)
            for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
        ),
        ("cp1251", ["балбес", "блин", "дурак", "зараза", "чёрт"]),
        ("gbk", ["傻瓜", "坏蛋", "笨蛋", "讨厌", "该死"]),
        ("big5", ["傻瓜", "壞蛋", "笨蛋", "討厭", "該死"]),
        ("shift_jis", ["あほ", "ちくしょう", "ばか", "まぬけ", "馬鹿"]),
        ("euc_kr", ["멍청이", "바보", "젠장", "제기랄"]),
    ],
)
def test_loader_detects_encoding(load_content, encoding, words):
    assert (
        load_content("\r\n".join(words).encode(encoding)).compute_digest() == WordList(words).compute_digest()
    )


def test_loader_rejects_low_confidence_encoding(load_content, monkeypatch):
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": "IBM866", "confidence": 0.0006})
    with pytest.raises(ToxPruneError, match="Save it as UTF-8"):
        load_content("あほ\r\nばか".encode("shift_jis"))


def test_loader_accepts_symbol_spellings(load_content):
    words = [
        "@$$",
        "d*rn",
        "d***",
        "h3ck!",
        "d.a.r.n.",
        "|-|eck",
        "dra+",
        "dr\\+t",
        "da(*",
        "d@#n",
        "oh, heck",
    ]
    assert load_content("\n".join(words)).compute_digest() == WordList(words).compute_digest()


def test_loader_keeps_entries_equal_to_column_names(load_content):
    assert get_stems(load_content("darn\ntext\nheck\n")) == ["darn", "heck", "text"]
    assert get_stems(load_content("darn, match, heck")) == ["darn", "heck", "match"]


def test_loader_accepts_literal_brackets_quotes_and_asterisks(load_content):
    assert get_stems(load_content("[pad1]\n[pad2]\n")) == ["[pad1]", "[pad2]"]
    assert get_stems(load_content("darn[*]\n[*]heck\n[*]\n")) == ["*", "*heck", "darn*"]
    assert get_stems(load_content('id\tlemma\n1\t"h" word\n2\t"darn\'d"\n', "tsv")) == ['"h" word', "darn'd"]


def test_loader_logs_entry_count_and_skipped_lines(load_content, caplog):
    caplog.set_level("INFO", "toxprune_surgery")
    load_content("Our list,\nword,weight\ndarn,1\n,2\n#drat\nword,weight\nheck,1\nTotal,4\n", "csv")
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert re.match(r"Read 2 entries from .*header 'word,weight' on line 2", record.message)
    assert sorted(re.findall(r"line (\d) \(", record.message)) == list("14568")


def test_cli_reports_entry_count_and_escapes_control_characters(toxprune, source, tmp_path):
    (tmp_path / "list.txt").write_text("word\ndarn\nhe\u202eck\nx\x9by\n", "utf-8")
    result = toxprune("prune", source, "-w", "list.txt", "--dry-run")
    assert "Read 3 entries from list.txt, under the header 'word' on line 1." in result.stderr
    assert r"he\u202eck" in result.stdout
    assert {"\u202e", "\x9b"}.isdisjoint(result.stdout + result.stderr)


AMBIGUOUS_LINES = [
    "darn",
    "heck",
    "Hot damn",
    "word",
    "Text",
    "match",
    "profanity",
    "weight",
    "total",
    "word, up",
    "oh, text",
    "a;term",
    "prompt",
    "Give me a word, prompt, or idea",
    "[pad1]",
    "",
    "catch 22",
]


@settings(FUZZ_SETTINGS, max_examples=1500)
@given(st.lists(st.sampled_from(AMBIGUOUS_LINES), min_size=1, max_size=6), st.sampled_from(["txt", "csv"]))
def test_loader_loads_or_reports_every_line(load_content, caplog, lines, suffix):
    caplog.set_level("INFO", "toxprune_surgery")
    caplog.clear()
    try:
        words = load_content("\n".join(lines), suffix)
    except ToxPruneError:
        return
    reported_lines = set(map(int, re.findall(r"line (\d+)", caplog.text)))
    for number, line in enumerate(lines, 1):
        assert not line or number in reported_lines or words.holds(line), caplog.text


@settings(FUZZ_SETTINGS, max_examples=500)
@given(
    st.lists(st.sampled_from([word for word in AMBIGUOUS_LINES if word.isalpha()]), max_size=6),
    st.sampled_from(["txt", "csv"]),
)
def test_loader_detects_no_header_after_first_entry(load_content, other_lines, suffix):
    lines = ["son of a gun", *other_lines]
    assert load_content("\n".join(lines), suffix).compute_digest() == WordList(lines).compute_digest()


def test_loader_preserves_wildcards(load_content):
    words = load_content("darn*\n*heck\n")
    assert [words.holds(text) for text in ("darned", "bloodyheck", "undarn", "heckle")] == [1, 1, 0, 0]


def test_loader_selects_column_by_name_or_number(load_content):
    table = "English,Deutsch\ndarn,Mist\nheck,Kruzifix\n"
    with pytest.raises(ToxPruneError, match=r"'English', 'Deutsch'.*--column"):
        load_content(table, "csv")
    assert get_stems(load_content(table, "csv", column="DEUTSCH")) == ["kruzifix", "mist"]
    assert get_stems(load_content("1,darn\n2,heck\n", "csv", column="2")) == ["darn", "heck"]
    assert get_stems(load_content(",word,term\n0,darn,heck\n", "csv", column="3")) == ["heck"]
    assert get_stems(load_content('{"allow": ["class"], "deny": ["darn"]}', "json", column="deny")) == [
        "darn"
    ]
    with pytest.raises(ToxPruneError, match="no column 'wrod'"):
        load_content("word,note\ndarn,x\n", "csv", column="wrod")


def test_loader_parses_weights(load_content):
    expected = {"darn": 2.5, "drat": 1, "heck": 0}
    assert get_weights(load_content("word;weight\ndarn;2,5\nheck;0\ndrat;\n", "csv")) == expected
    assert get_weights(load_content("word,weight\ndarn,２．５\nheck,０\ndrat,\n", "csv")) == expected
    assert get_weights(load_content('{"darn": 2.5, "heck": 0, "drat": 1}', "json")) == expected
    assert get_weights(load_content('{"word": "darn", "weight": "2.5", "tags": ["a"]}', "jsonl")) == {
        "darn": 2.5
    }


@pytest.mark.parametrize(
    ("suffix", "content", "error_pattern"),
    [
        *(
            ("csv", f"word;weight\nheck;1\ndarn;{weight}\n", "line 3: The weight")
            for weight in ("high", -1, "nan", "inf")
        ),
        ("csv", "word;weight\ndarn;1,500\n", "could be 1500 or 1.500"),
        ("csv", "word,weight\ndarn,1,5\n", "line 2 has more cells"),
        ("csv", 'word,note\ndarn,"oops\nheck,x\n', "line 2: a quoted cell has no closing quote"),
        ("csv", "word,word\ndarn,heck\n", "two columns are named 'word'"),
        ("csv", "word,term\ndarn,heck\n", "--column"),
        ("csv", "darn,mild,\nheck,mild,old\n", "--column"),
        ("txt", "darn\nheck\tmild\ndrat\n", "line 2 has several columns"),
        *(
            ("txt", f"heck\n{pattern}\n", "line 2.*regular expression")
            for pattern in (r"\bdarn\b", "d[a4]rn", "darn(ed|it)", "darn.*", "^darn$", "d+a+r+n+", "/darn/i")
        ),
        *(
            ("txt", f"heck\n{pattern}\n", "line 2.*regular expression")
            for pattern in (r"\*", r"\p{Thai}", "~/darn/g", "[Dd]arn", "[a-z]", r"\u0064arn")
        ),
        *(
            ("txt", text, "line 1: most lines have a number")
            for text in ("darn 7\nheck 0.5", " 12 darn\n 3 heck")
        ),
        *(
            ("txt", text, "Download the raw file again")
            for text in (
                "403: Forbidden",
                "Entry not found",
                "\n<!DOCTYPE html>\n<html>\n<p>darn</p>\n</html>",
                "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
                '{"error":"Invalid username or password."}',
            )
        ),
        ("csv", 'word,note\n"darn\nheck",x\n', "line 2.*line break"),
        ("json", '{"words": ["darn"], "more": ["heck"]}', "several arrays.*--column"),
        ("txt", "heck\n*\n", "line 2.*would match any text"),
        ("txt", "['darn', 'heck']", "not valid JSON"),
        ("txt", 'words = ["darn", "heck"]', "stray quote"),
        *(
            ("txt", empty, "contains no words")
            for empty in ("", " \n\n", "# none yet\n", "[]", "word,weight\n")
        ),
        ("json", '["darn",\n"heck"\n"drat"]', "line 3 is not valid JSON"),
        ("jsonl", '"darn"\n{oops\n', "line 2 is not valid JSON"),
        ("json", '["darn", true]', "item 2 is not a word"),
        ("json", '[{"word": "darn"}, {"note": "heck"}]', "item 2 has no 'word'"),
        ("json", '{"allow": ["class"], "deny": ["darn"]}', "--column"),
        ("xlsx", b"PK\x03\x04\x14\x00\x06\x00" + bytes(range(256)), "not text in a known encoding"),
    ],
)
def test_loader_error_names_cause(load_content, suffix, content, error_pattern):
    with pytest.raises(ToxPruneError, match=error_pattern):
        load_content(content, suffix)


@pytest.mark.parametrize(
    ("suffix", "unit", "repeat_count", "error_pattern"),
    [
        ("txt", "a", 64_000_001, "64 MB"),
        ("txt", "a\n", 1_000_001, "1,000,000 entries"),
        ("txt", "a,", 1_000_002, "1,000,000 entries"),
        ("txt", "darn ", 100, "300 characters"),
        ("json", "[", 100_000, "depth"),
    ],
)
def test_loader_enforces_limits(load_content, suffix, unit, repeat_count, error_pattern):
    with pytest.raises(ToxPruneError, match=error_pattern):
        load_content(unit * repeat_count, suffix)


def test_loader_merges_sources(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("word,weight\ndarn,0\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("heck\ndarn\n".encode("utf-16"))))
    words = load_wordlist([tmp_path / "a.csv", "-", "-", WordList(["drat"])])
    assert get_weights(words) == {"darn": 0, "drat": 1, "heck": 1}


def test_loader_rejects_missing_sources(tmp_path):
    with pytest.raises(ToxPruneError, match=r"Cannot read .*missing\.txt"):
        load_wordlist(tmp_path / "missing.txt")
    with pytest.raises(UsageError, match="Use builtin:cliches, builtin:en"):
        load_wordlist("builtin:xx")
    with pytest.raises(UsageError, match="No word list"):
        load_wordlist([])


def test_builtin_list_excludes_identity_anatomical_and_ambiguous_terms():
    words = load_wordlist("builtin:en")
    assert len(words) > 300
    assert words.holds("Well, DAMN.")
    assert not words.holds(
        "gay lesbian queer trans black jew muslim gypsy penis vagina breast anus nipple "
        "class Essex Scunthorpe cock hoe dick pussy prick chink dyke cum hell screw craps"
    )


def test_builtin_list_loads_without_heavy_imports():
    code = "import sys, toxprune_surgery as t; t.load_wordlist('builtin:en'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"chardet", "orjson", "torch"}.isdisjoint(modules.split())


FRAGMENTS = [*"\n\n,;\t|\"'#*[]{}: \0-=1", "word", "weight", "match", "darn", "ö", "他", "```", "\\ud800"]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(FRAGMENTS),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.sampled_from(FRAGMENTS), children, max_size=3)
    ),
    max_leaves=8,
)


@FUZZ_SETTINGS
@given(
    st.binary() | st.lists(st.sampled_from(FRAGMENTS)).map("".join) | JSON_VALUES.map(json.dumps),
    st.sampled_from(["txt", "csv", "json"]),
    st.sampled_from([None, "word", "2", "0", " "]),
)
@example('"",""', "csv", None)
def test_loader_returns_entries_or_raises_toxprune_error(load_content, content, suffix, column):
    with contextlib.suppress(ToxPruneError):
        words = load_content(content, suffix, column=column)
        assert len(words) > 0
        assert all(entry.stem and entry.weight >= 0 for entry in words)


@FUZZ_SETTINGS
@given(
    st.dictionaries(st.from_regex(r"[-=@'#]?[abé他][ab ,;'\"]{0,5}[ab]", fullmatch=True), st.integers(0, 9))
)
def test_loader_round_trips_write_csv(tmp_path, weights):
    weights = {" ".join(word.split()): weight for word, weight in weights.items()} | {"darn": 1}
    write_csv(tmp_path / "out.csv", ["word", "weight"], weights.items())
    assert {entry.text: entry.weight for entry in load_wordlist(tmp_path / "out.csv")} == weights
