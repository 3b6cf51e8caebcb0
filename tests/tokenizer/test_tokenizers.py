"""Pruning each tokenizer family and source file format."""

import base64
import io
import json

import pytest
import sentencepiece
import tiny
import transformers
from transformers import AutoTokenizer

from toxprune_surgery import ToxPruneError, WordList, prune
from toxprune_surgery.tokenizer.vocabulary import Vocabulary

SENTENCE = "What the heck, the darn class! Darn assistant"


def prune_and_check(source, wordlist, tmp_path, **options):
    result = prune(source, wordlist, output=tmp_path / "out", **options)
    assert result.report.level == "model"
    original, pruned = AutoTokenizer.from_pretrained(source), AutoTokenizer.from_pretrained(result.output)
    assert pruned.decode(pruned.encode(SENTENCE)) == original.decode(original.encode(SENTENCE))
    assert len(pruned.encode(" darn")) > len(original.encode(" darn"))
    tiny.assert_logits_preserved(source, result.output, result.plan.removed_ids)
    return result.output


def add_model(model_directory, model_type="llama"):
    (model_directory / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = AutoTokenizer.from_pretrained(model_directory, mistral_format=False)
    tiny.build_model(tokenizer, model_type).save_pretrained(model_directory)
    return model_directory


@pytest.fixture
def model_directory(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def write_tokenizer_config(model_directory, class_name, **settings):
    (model_directory / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": class_name, **settings})
    )


def get_tiktoken_tokens():
    """Return the tiny byte-level vocabulary as base64 strings in rank order, as tiktoken stores it."""
    merged_tokens = Vocabulary(json.loads(tiny.build_tokenizer().backend_tokenizer.to_str())).token_bytes[
        256:-4
    ]
    return [
        base64.b64encode(token).decode()
        for token in [*(bytes([byte]) for byte in range(256)), *merged_tokens]
    ]


@pytest.mark.parametrize("keep_ids", [False, True])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_prune_preserves_logits_for_every_tokenizer_family(tmp_path, wordlist, family, keep_ids):
    source = tiny.save_checkpoint(tmp_path / "in", tiny.build_tokenizer(family, chat=True))
    prune_and_check(source, wordlist, tmp_path, keep_ids=keep_ids)


def test_wordpiece_continuation_token_is_not_matched_as_word(tmp_path, wordlist):
    source = tiny.save_checkpoint(tmp_path / "in", tiny.build_tokenizer("wordpiece"))
    output = prune_and_check(source, wordlist, tmp_path)
    vocab = AutoTokenizer.from_pretrained(output).get_vocab()
    assert "##ass" in vocab and "ass" not in vocab


def test_words_merged_from_removed_token_stay_single_tokens(tmp_path, model_directory, wordlist):
    tiny.build_tokenizer().backend_tokenizer.model.save(str(model_directory))
    write_tokenizer_config(model_directory, "GPT2Tokenizer")
    output = prune_and_check(add_model(model_directory), wordlist, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(output)
    assert tokenizer.tokenize(" class assistant darned") == ["Ġclass", "Ġassistant", "Ġdarned"]
    assert tokenizer.eos_token == "<|endoftext|>"


def test_merge_format_is_preserved_and_declared_ids_are_remapped(tmp_path, wordlist):
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens(["fiddlesticks", "<tool>"])
    source = tiny.save_checkpoint(tmp_path / "in", tokenizer)
    spec = json.loads((source / "tokenizer.json").read_text("utf-8"))
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None, "pad_type_id": 0}
    tiny.edit_json(
        source / "tokenizer.json",
        model=spec["model"] | {"merges": [" ".join(pair) for pair in spec["model"]["merges"]]},
        padding=padding | {"pad_id": tokenizer.pad_token_id, "pad_token": "<pad>"},
    )
    added_tokens = {token.pop("id"): token for token in spec["added_tokens"]}
    tiny.edit_json(source / "tokenizer_config.json", added_tokens_decoder=added_tokens)
    output = prune_and_check(source, wordlist, tmp_path)
    spec = json.loads((output / "tokenizer.json").read_text("utf-8"))
    pruned = AutoTokenizer.from_pretrained(output)
    assert all(isinstance(merge, str) for merge in spec["model"]["merges"])
    assert spec["padding"]["pad_id"] == pruned.pad_token_id
    assert "fiddlesticks" not in pruned.get_vocab() and pruned.encode("<tool>") == [len(pruned) - 1]


@pytest.mark.parametrize("keep_ids", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "file_name", "tokenizer_class"),
    [("bpe", "tokenizer.model", "LlamaTokenizer"), ("unigram", "spiece.model", "T5Tokenizer")],
)
def test_sentencepiece_model_is_rewritten_to_match_tokenizer_json(
    tmp_path, model_directory, wordlist, algorithm, file_name, tokenizer_class, keep_ids
):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*tiny.TEXT, SENTENCE] * 20),
        model_writer=model,
        model_type=algorithm,
        vocab_size=400,
        hard_vocab_limit=False,
        byte_fallback=algorithm == "bpe",
        **({} if algorithm == "bpe" else {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}),
        minloglevel=2,
    )
    (model_directory / file_name).write_bytes(model.getvalue())
    write_tokenizer_config(
        model_directory, tokenizer_class, **({} if algorithm == "bpe" else {"extra_ids": 0})
    )
    output = prune_and_check(add_model(model_directory), wordlist, tmp_path, keep_ids=keep_ids)
    processor = sentencepiece.SentencePieceProcessor(str(output / file_name))
    pruned = AutoTokenizer.from_pretrained(output)
    token_ids = list(range(len(processor)))
    assert processor.id_to_piece(token_ids) == pruned.convert_ids_to_tokens(token_ids)
    assert processor.encode(SENTENCE) == pruned.encode(SENTENCE, add_special_tokens=False)


def test_vocab_txt_source_is_pruned(tmp_path, model_directory, wordlist):
    vocab = tiny.build_tokenizer("wordpiece").get_vocab()
    (model_directory / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(vocab)])
    )
    write_tokenizer_config(model_directory, "BertTokenizer", do_lower_case=False)
    assert (prune_and_check(add_model(model_directory), wordlist, tmp_path) / "vocab.txt").exists()


def test_tiktoken_source_is_pruned(tmp_path, model_directory, wordlist):
    (model_directory / "tokenizer.model").write_text(
        "".join(f"{text} {rank}\n" for rank, text in enumerate(get_tiktoken_tokens()))
    )
    write_tokenizer_config(model_directory, "PreTrainedTokenizerFast", eos_token="<|end|>")
    assert not (prune_and_check(add_model(model_directory), wordlist, tmp_path) / "tokenizer.model").exists()


def test_tekken_source_is_pruned(tmp_path, model_directory, wordlist):
    vocab = [
        {"rank": rank, "token_bytes": text, "token_str": None}
        for rank, text in enumerate(get_tiktoken_tokens())
    ]
    config = {
        "pattern": r" ?\p{L}+| ?[^\s\p{L}]+|\s+",
        "num_vocab_tokens": len(vocab),
        "default_vocab_size": len(vocab) + 100,
        "default_num_special_tokens": 100,
        "version": "v3",
    }
    names = ["<unk>", "<s>", "</s>", "<pad>"]
    special_tokens = [
        {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
    ]
    (model_directory / "tekken.json").write_text(
        json.dumps({"config": config, "vocab": vocab, "special_tokens": special_tokens})
    )
    result = prune(add_model(model_directory, "mistral"), wordlist, output=tmp_path / "out")
    assert result.report.level == "model" and "tekken.json" not in result.left_out
    pruned = AutoTokenizer.from_pretrained(result.output)
    assert "Ġdarn" not in pruned.get_vocab()
    assert pruned.decode(pruned.encode(SENTENCE), skip_special_tokens=True) == SENTENCE


def test_python_tokenizer_is_rejected(tmp_path):
    source = tiny.save_checkpoint(tmp_path / "in")
    write_tokenizer_config(source, transformers.BioGptTokenizer.__name__)
    with pytest.raises(ToxPruneError, match="written in Python"):
        prune(source, WordList(["darn"]), output=tmp_path / "out")
