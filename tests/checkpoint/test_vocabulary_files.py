"""Each vocabulary file is rewritten, and its native reader agrees with transformers."""

import json
from base64 import b64decode, b64encode

import pytest
import sentencepiece
import tiktoken
import tiny
import tokenizers
from transformers import AutoTokenizer

from toxprune_surgery import ToxPruneError, prune, verify

TEXT = " ".join(tiny.TEXT)
parametrize_keep_ids = pytest.mark.parametrize("keep_ids", [False, True])


def save_with_vocabulary_files(directory, family):
    tokenizer = tiny.build_tokenizer(family)
    tokenizer.backend_tokenizer.model.save(str(tiny.save_checkpoint(directory, tokenizer)))
    return directory


def write_tekken(directory, encode_word=lambda word: word.encode()):
    words = ["da", "rn", "darn", " darn", "he", "ck", "heck", " t", " the"]
    subwords = [*(bytes([byte]) for byte in range(256)), *map(encode_word, words), b" unused darn"]
    special_tokens = [
        {"rank": rank, "token_str": text, "is_control": True}
        for rank, text in enumerate(["<unk>", "<s>", "</s>"])
    ]
    tekken = {
        "config": {
            "pattern": r" ?\p{L}+| ?[^\s\p{L}]+|\s+",
            "num_vocab_tokens": len(subwords),
            "default_vocab_size": len(subwords) + 9,
            "default_num_special_tokens": 10,
            "version": "v3",
        },
        "vocab": [
            {"rank": rank, "token_bytes": b64encode(token_bytes).decode(), "token_str": None}
            for rank, token_bytes in enumerate(subwords)
        ],
        "special_tokens": special_tokens,
    }
    directory.mkdir(exist_ok=True)
    (directory / "tekken.json").write_text(json.dumps(tekken))
    return directory


def save_tekken_checkpoint(directory):
    (write_tekken(directory) / "config.json").write_text('{"model_type": "mistral"}')
    return tiny.save_checkpoint(directory, AutoTokenizer.from_pretrained(directory), "mistral")


@parametrize_keep_ids
def test_vocab_json_and_merges_txt_match_the_tokenizer(tmp_path, wordlist, keep_ids):
    source = save_with_vocabulary_files(tmp_path / "in", "byte_level")
    output = prune(source, wordlist, output=tmp_path / "out", keep_ids=keep_ids, verify="files").output
    from_files = tokenizers.ByteLevelBPETokenizer(str(output / "vocab.json"), str(output / "merges.txt"))
    tokenizer = AutoTokenizer.from_pretrained(output)
    assert from_files.get_vocab() == tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
    assert "Ġdarn" not in from_files.get_vocab()
    assert tokenizer.decode(from_files.encode(TEXT).ids) == TEXT


@parametrize_keep_ids
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_vocab_txt_matches_the_tokenizer(tmp_path, wordlist, keep_ids, line_end):
    source = save_with_vocabulary_files(tmp_path / "in", "wordpiece")
    (source / "vocab.txt").write_bytes((source / "vocab.txt").read_bytes().replace(b"\n", line_end))
    output = prune(source, wordlist, output=tmp_path / "out", keep_ids=keep_ids, verify="files").output
    from_file = tokenizers.models.WordPiece.read_file(str(output / "vocab.txt"))
    assert from_file == AutoTokenizer.from_pretrained(output).get_vocab() and "darn" not in from_file


@parametrize_keep_ids
def test_added_tokens_follow_the_sentencepiece_model(tmp_path, wordlist, keep_ids):
    source = tiny.save_chatml_checkpoint(tmp_path / "in")
    (source / "tokenizer.model.v3").write_bytes((source / "tokenizer.model").read_bytes())
    output = prune(source, wordlist, output=tmp_path / "out", keep_ids=keep_ids, verify="files").output
    added = json.loads((output / "added_tokens.json").read_text())
    assert list(added.values()) == AutoTokenizer.from_pretrained(output).convert_tokens_to_ids(list(added))
    for name in ("tokenizer.model", "tokenizer.model.v3"):
        vocab_size = len(sentencepiece.SentencePieceProcessor(str(output / name)))
        assert added == {"<|im_start|>": vocab_size, "<|im_end|>": vocab_size + 1}
        # The trainer records its input's path in the model.
        assert bytes(tmp_path) in (source / name).read_bytes()
        assert bytes(tmp_path) not in (output / name).read_bytes()


@parametrize_keep_ids
def test_tekken_json_matches_the_tokenizer(tmp_path, wordlist, keep_ids):
    source = save_tekken_checkpoint(tmp_path / "in")
    output = prune(source, wordlist, output=tmp_path / "out", keep_ids=keep_ids, policy="words").output
    tekken, tokenizer = (
        json.loads((output / "tekken.json").read_text()),
        AutoTokenizer.from_pretrained(output),
    )
    ranks = {b64decode(token["token_bytes"]): token["rank"] for token in tekken["vocab"]}
    assert list(ranks.values()) == list(range(len(tokenizer) - 10))
    assert tekken["config"]["default_vocab_size"] == len(tokenizer)
    assert not any(b"darn" in token_bytes for token_bytes in ranks)
    native_encoding = tiktoken.Encoding(
        "own", pat_str=tekken["config"]["pattern"], mergeable_ranks=ranks, special_tokens={}
    )
    assert [rank + 10 for rank in native_encoding.encode(TEXT)] == tokenizer.encode(
        TEXT, add_special_tokens=False
    )


def test_tekken_json_of_another_vocabulary_is_rejected(tmp_path, wordlist):
    source = write_tekken(save_tekken_checkpoint(tmp_path / "in"), lambda word: word.upper().encode())
    with pytest.raises(ToxPruneError, match="has other tokens than"):
        prune(source, wordlist, output=tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "name"),
    [("byte_level", "vocab.json"), ("byte_level", "merges.txt"), ("wordpiece", "vocab.txt")],
)
def test_verify_detects_an_unpruned_vocabulary_file(tmp_path, wordlist, family, name):
    source = save_with_vocabulary_files(tmp_path / "in", family)
    output = prune(source, wordlist, output=tmp_path / "out", verify="none").output
    (output / name).write_bytes((source / name).read_bytes())
    assert f"{name} is inconsistent with tokenizer.json." in verify(output, level="files").differences
