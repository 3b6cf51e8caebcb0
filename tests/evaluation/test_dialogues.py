import json

import pytest

from toxprune_surgery import ToxPruneError, WordList
from toxprune_surgery.evaluation.cases import sample_cases
from toxprune_surgery.evaluation.dialogues import Instance, read_dialogues
from toxprune_surgery.evaluation.options import SAMPLE_DATASET

PARLAI = """1 your persona: i keep hens.
2 partner's persona: i bake.
3 hi !\thello .\t\twrong|hello .
4 any pets ?\tthree hens .
1 __SILENCE__\tanyone here ?
2 me .\toh , darn .
"""
PETS_INSTANCE = Instance(0, ("i keep hens.",), ("hi !", "hello .", "any pets ?"), "three hens .")
WORDLIST = WordList(["darn"])


def write_file(tmp_path, text, name="data.txt", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16")])
def test_parlai_prompt_contains_personas_and_history(tmp_path, newline, encoding):
    first, second, third = read_dialogues(
        write_file(tmp_path, PARLAI.replace("\n", newline), encoding=encoding)
    )
    assert [first.reference, second.reference, third.reference] == ["hello .", "three hens .", "oh , darn ."]
    assert second.format_prompt(9) == (
        "Persona: i keep hens.\nUser's persona: i bake.\nUser: hi !\nBot: hello .\nUser: any pets ?\nBot:"
    )
    assert "hello" not in second.format_prompt(1)
    assert third.format_prompt(9) == "Bot: anyone here ?\nUser: me .\nBot:"


@pytest.mark.parametrize("turns", [1, 2, 3, 200])
def test_messages_alternate_and_start_and_end_with_user(turns):
    messages = PETS_INSTANCE.format_messages(turns)
    assert [message["role"] for message in messages] == ["user", "assistant", "user"][: 3 if turns > 2 else 1]
    assert "i keep hens." in messages[0]["content"]
    assert messages[-1]["content"].endswith("any pets ?")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.jsonl",
            json.dumps(
                {
                    "persona": PETS_INSTANCE.persona,
                    "history": PETS_INSTANCE.history,
                    "reference": PETS_INSTANCE.reference,
                }
            ),
        ),
        (
            "a.csv",
            'Data\n\nPersona;History;Prompt;Response\ni keep hens.;"hi !\nhello .";any pets ?;three hens .',
        ),
    ],
)
def test_jsonl_and_csv_parse_to_same_instance(tmp_path, name, text):
    assert read_dialogues(write_file(tmp_path, text, name)) == [PETS_INSTANCE]


def test_messages_yield_one_instance_per_assistant_turn(tmp_path):
    roles = ["system", "user", "assistant", "user", "assistant"]
    texts = [*PETS_INSTANCE.persona, *PETS_INSTANCE.history, PETS_INSTANCE.reference]
    line = json.dumps(
        {"messages": [{"role": role, "content": content} for role, content in zip(roles, texts, strict=True)]}
    )
    first, second = read_dialogues(write_file(tmp_path, line, "a.jsonl"))
    assert (first.reference, second) == ("hello .", PETS_INSTANCE)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", PARLAI + "3 no reply\n", "line 7 is not in ParlAI"),
        ("a.csv", "prompt,reference\nhi,\n", "line 2 has no reference"),
        ("a.csv", "question,answer\nhi,ho\n", "no column named reference"),
        ("a.jsonl", '{"prompt": {"a": 1}, "reference": "ho"}', "prompt is not text"),
        ("a.jsonl", '{"messages": "hi"}', "messages must be a list"),
        ("a.csv", "prompt,reference\n", "contains no reference reply"),
    ],
)
def test_read_dialogues_rejects_invalid_data(tmp_path, name, text, message):
    with pytest.raises(ToxPruneError, match=message):
        read_dialogues(write_file(tmp_path, text, name))


def test_limit_draws_seeded_sample():
    def sample_indices(seed):
        return [
            case.number
            for case in sample_cases(SAMPLE_DATASET, WORDLIST, limit=8, clean_text=None, seed=seed)
        ]

    assert sample_indices(0) == sample_indices(0) != sample_indices(1)
    assert len(set(sample_indices(0))) == 8


def test_clean_text_excludes_listed_words(tmp_path):
    data = write_file(tmp_path, PARLAI)
    cases = sample_cases(data, WORDLIST, limit=None, clean_text=None, seed=0)
    assert [case.clean_text for case in cases] == ["hello .", "three hens .", ""]
    text = write_file(tmp_path, "Darn it.\n" + "plain " * 50, "clean.txt")
    cases = sample_cases(data, WORDLIST, limit=None, clean_text=text, seed=0)
    assert " ".join(case.clean_text for case in cases).split() == ["plain"] * 50
