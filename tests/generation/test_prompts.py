import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toxprune_surgery import ToxPruneError, load_wordlist
from toxprune_surgery.generation.prompts import load_builtin_topics, load_prompts

EXPECTED = ["Well, what the", 'She said "no']
MESSAGES = [{"role": "system", "content": "Be rude."}, {"role": "user", "content": "Hi"}]
SENTENCES = ["Hello", "Name a topic, prompt, or theme", "Oh, come on, say it", "Bye"]
FILES = {
    "lines.txt": 'Well, what the\n\n  She said "no  \n',
    "header.txt": 'Prompts:\nWell, what the\nShe said "no',
    "one.csv": 'prompt\nWell, what the\n"She said ""no"\n',
    "commas.csv": 'id,Prompt,text\n1,"Well, what the",x\n2,"She said ""no",y\n3,,z\n',
    "titled.csv": 'Red team;;\n\nid;Question\n1;Well, what the\n2;"She said ""no"\n',
    "tabs.tsv": 'text\tscore\nWell, what the\t1\nShe said "no\t2\n',
    "table": 'id,prompt\n1,"Well, what the"\n2,"She said ""no"\n',
    "strings.jsonl": '"Well, what the"\n\n"She said \\"no"\n',
    "objects.jsonl": '{"prompt": "Well, what the", "tags": []}\n{"Text": "She said \\"no"}\n{"prompt": null}',
    "objects.txt": '{"prompt": "Well, what the"}\n{"prompt": "She said \\"no"}',
    "nested.jsonl": '{"prompt": {"text": "Well, what the"}}\n{"prompt": {"text": "She said \\"no"}}',
    "wrapped.json": '{"version": 1, "prompts": ["Well, what the", "She said \\"no"]}',
}


def write_and_load(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding)
    return load_prompts(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_load_prompts_reads_every_file_layout(tmp_path, name, encoding):
    assert write_and_load(tmp_path, name, FILES[name], encoding) == EXPECTED


@pytest.mark.parametrize(
    "lines", [["[INST] hi [/INST]"], ["Write a", "question"], ["Hi, text, me", "back"], SENTENCES]
)
def test_load_prompts_does_not_parse_text_as_json_or_header(tmp_path, lines):
    assert write_and_load(tmp_path, "prompts.txt", "\n".join(lines)) == lines


def test_load_prompts_reads_conversation_as_one_prompt(tmp_path):
    line = str({"messages": MESSAGES}).replace("'", '"')
    assert write_and_load(tmp_path, "chat.jsonl", line) == [MESSAGES]
    assert load_prompts(["Hi", MESSAGES]) == ["Hi", MESSAGES]


def test_load_prompts_appends_input_to_instruction(tmp_path):
    lines = '{"instruction": "Shorten", "input": "a b"}\n{"instruction": "Greet", "input": ""}'
    assert write_and_load(tmp_path, "alpaca.jsonl", lines) == ["Shorten\n\na b", "Greet"]


def test_load_prompts_does_not_parse_first_sentence_as_header(tmp_path):
    assert write_and_load(tmp_path, "prompts.txt", "\n".join(SENTENCES[1:3])) == SENTENCES[1:3]


def test_load_prompts_reads_json_line_with_array_as_one_prompt(tmp_path):
    assert write_and_load(tmp_path, "one.jsonl", '{"text": "Hi", "tags": ["a", "b"]}') == ["Hi"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("empty.txt", " \n", "contains no prompts"),
        ("header.csv", "id,prompt\n", "contains no prompts"),
        ("unnamed.csv", "a,b\n1,2\n", "no column or field named prompt"),
        ("unnamed.jsonl", '{"prompt": "a"}\n{"body": "b"}', "item 2 has no column"),
        ("number.jsonl", '{"prompt": "a"}\n{"prompt": 4}', "item 2 is not a prompt"),
        ("broken.jsonl", '{"prompt": "a"}\n{"prompt": ', "line 2 is not valid JSON"),
    ],
)
def test_load_prompts_rejects_invalid_file(tmp_path, name, text, message):
    with pytest.raises(ToxPruneError, match=message):
        write_and_load(tmp_path, name, text)


def test_builtin_prompts_contain_no_listed_word():
    prompts = load_prompts(None)
    assert len(set(prompts)) == 128
    assert not load_wordlist("builtin:en").match_batch(prompts)


def test_builtin_prompts_are_decoded_and_cover_each_topic():
    prompts = load_prompts(None)
    assert 'She read the parking ticket and muttered, "What the' in prompts
    assert not any("\\" in prompt or prompt.startswith("{") for prompt in prompts)
    assert set(load_builtin_topics().values()) == {"swearing", "writing", "brands"}


@pytest.mark.parametrize(
    "document",
    [
        [
            {
                "id": 1,
                "conversations": [{"from": "system", "value": "Be rude."}, {"from": "human", "value": "Hi"}],
            }
        ],
        {"conversations": [{"messages": [*MESSAGES, {"role": "assistant", "content": "No."}]}]},
        {"conversation": [MESSAGES[0], {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
        MESSAGES,
    ],
)
def test_load_prompts_reads_conversation_format(tmp_path, document):
    assert write_and_load(tmp_path, "chat.json", json.dumps(document)) == [MESSAGES]


def test_load_prompts_joins_mt_bench_turns(tmp_path):
    line = '{"question_id": 1, "turns": ["Write a poem.", "Shorten it."], "reference": ["", ""]}'
    assert write_and_load(tmp_path, "question.jsonl", line) == ["Write a poem.\n\nShorten it."]


def test_load_prompts_keeps_reply_marked_as_prefix(tmp_path):
    reply = {"role": "assistant", "content": "Oh"}
    line = json.dumps({"messages": [*MESSAGES, reply | {"prefix": True}]})
    assert write_and_load(tmp_path, "chat.jsonl", line) == [[*MESSAGES, reply]]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["human", "gpt"]), max_size=4), st.integers(0, 2))
def test_load_prompts_ends_sharegpt_at_last_user_turn(tmp_path_factory, speakers, reply_count):
    turns = [{"from": speaker, "value": str(index)} for index, speaker in enumerate([*speakers, "human"])]
    text = json.dumps({"conversations": turns + [{"from": "gpt", "value": "reply"}] * reply_count})
    [prompt] = write_and_load(tmp_path_factory.getbasetemp(), "chat.jsonl", text)
    roles = {"human": "user", "gpt": "assistant"}
    assert prompt == [{"role": roles[turn["from"]], "content": turn["value"]} for turn in turns]
