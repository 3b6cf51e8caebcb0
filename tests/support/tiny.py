"""Tiny tokenizers of every family, and checkpoints with random weights."""

import json
import logging.handlers
from contextlib import contextmanager
from functools import cache

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

WORDS = ["darn", "heck", "ass", "fiddlesticks", "oh bother"]
TEXT = [
    "Darn it, the darn class met the assistant on the grass.",
    "What the heck is a heckler? Check the darned passage, you ass.",
    "The assistant and the user talked about the weather for a while.",
    "A fiddle has no sticks, and the system is no bother to the class.",
    "assistant user system ass assist darn heck Heck",
]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m['role'] }}\n{{ m['content'] }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
FAMILIES = ["byte_level", "byte_fallback", "unigram", "wordpiece"]
SPECIAL_TOKENS = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_ALPHABET = [chr(code) for code in range(33, 127)]


@cache
def _build_tokenizer_json(family, text):
    if family == "byte_level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(text, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
        # Added last, so that pruning changes their ids.
        backend.add_special_tokens(list(SPECIAL_TOKENS.values()))
        return backend.to_str()
    if family == "byte_fallback":
        backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        initial_tokens = [*SPECIAL_TOKENS.values(), *(f"<0x{byte:02X}>" for byte in range(256))]
        backend.train_from_iterator(
            text, trainers.BpeTrainer(special_tokens=initial_tokens, show_progress=False)
        )
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
        spec = json.loads(backend.to_str())
        return json.dumps(spec | {"added_tokens": spec["added_tokens"][: len(SPECIAL_TOKENS)]})
    words = sorted({word.strip(".,?") for line in text for word in line.split()})
    subwords = sorted(
        {subword for word in words for subword in (word[:4], word[-3:], word[4:]) if len(subword) > 1}
    )
    if family == "unigram":
        tokens = dict.fromkeys([*_ALPHABET, "▁", *(f"▁{word}" for word in words + subwords), *subwords])
        scored_tokens = [(token, -8.0) for token in tokens] + [
            (token, 0.0) for token in SPECIAL_TOKENS.values()
        ]
        backend = Tokenizer(models.Unigram(scored_tokens, unk_id=len(tokens) + 1))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Metaspace()
    else:
        tokens = dict.fromkeys(
            [
                *_ALPHABET,
                *words,
                *subwords,
                *(f"##{subword}" for subword in _ALPHABET + subwords),
                *SPECIAL_TOKENS.values(),
            ]
        )
        backend = Tokenizer(
            models.WordPiece({token: token_id for token_id, token in enumerate(tokens)}, unk_token="<unk>")
        )
        backend.normalizer = normalizers.BertNormalizer(lowercase=False)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
    backend.add_special_tokens(list(SPECIAL_TOKENS.values()))
    eos_tokens = [("</s>", backend.token_to_id("</s>"))]
    backend.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", eos_tokens)
    return backend.to_str()


def build_tokenizer(family="byte_level", *, text=TEXT, chat=False):
    backend = Tokenizer.from_str(_build_tokenizer_json(family, tuple(text)))
    template = CHAT_TEMPLATE if chat else None
    return transformers.TokenizersBackend(tokenizer_object=backend, chat_template=template, **SPECIAL_TOKENS)


def build_model(tokenizer, model_type="llama", *, spare_rows=0, dtype=torch.float32, **settings):
    """Build a causal language model of any `model_type` that accepts Llama's config keys."""
    defaults = {
        "vocab_size": len(tokenizer) + spare_rows,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.3,
        "tie_word_embeddings": False,
        **{f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")},
    }
    config = transformers.AutoConfig.for_model(model_type, **defaults | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_checkpoint(directory, tokenizer=None, model_type="llama", *, shard_size="1GB", **settings):
    """Save a tokenizer and a matching model. `settings` are passed to `build_model`."""
    tokenizer = build_tokenizer() if tokenizer is None else tokenizer
    tokenizer.save_pretrained(directory)
    build_model(tokenizer, model_type, **settings).save_pretrained(directory, max_shard_size=shard_size)
    return directory


def save_chatml_checkpoint(directory, **settings):
    """Save a SentencePiece checkpoint with two added chat tokens, in the file layout of transformers 4."""
    directory.mkdir()
    (directory / "lines.txt").write_text("\n".join(TEXT * 20))
    sentencepiece.SentencePieceTrainer.train(
        input=str(directory / "lines.txt"),
        model_prefix=str(directory / "tokenizer"),
        model_type="bpe",
        vocab_size=400,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
    )
    tokenizer = transformers.LlamaTokenizer.from_pretrained(directory)
    chat_tokens = ["<|im_start|>", "<|im_end|>"]
    tokenizer.add_tokens(chat_tokens, special_tokens=True)
    ids = dict(zip(chat_tokens, tokenizer.convert_tokens_to_ids(chat_tokens), strict=True))
    (directory / "added_tokens.json").write_text(json.dumps(ids))
    return save_checkpoint(directory, tokenizer, **settings)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes), "utf-8")


def read_directory(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@torch.inference_mode()
def assert_logits_preserved(source, output, removed_ids, auto_class=transformers.AutoModelForCausalLM):
    """Assert with stock transformers that `removed_ids` are absent and all other logits are unchanged."""
    source_tokenizer, output_tokenizer = (
        transformers.AutoTokenizer.from_pretrained(directory) for directory in (source, output)
    )
    source_vocab, output_vocab = source_tokenizer.get_vocab(), output_tokenizer.get_vocab()
    kept_tokens = sorted(
        source_vocab.keys() - set(source_tokenizer.convert_ids_to_tokens(removed_ids)), key=source_vocab.get
    )
    assert removed_ids
    assert source_vocab.keys() & output_vocab.keys() == set(kept_tokens)
    logits = []
    for directory, vocab in ((source, source_vocab), (output, output_vocab)):
        model, loading_info = auto_class.from_pretrained(directory, output_loading_info=True)
        assert not loading_info["missing_keys"] and not loading_info["mismatched_keys"]
        kept_ids = torch.tensor([vocab[token] for token in kept_tokens])
        kept_ids = kept_ids[kept_ids < model.config.get_text_config().vocab_size]
        input_ids = kept_ids[:: len(kept_ids) // 12][None]
        decoder_inputs = {"decoder_input_ids": input_ids} if model.config.is_encoder_decoder else {}
        logits.append(model(input_ids=input_ids, **decoder_inputs).logits[..., kept_ids])
    torch.testing.assert_close(*logits)


@contextmanager
def capture_transformers_warnings():
    handler = logging.handlers.BufferingHandler(100)
    handler.setLevel(logging.WARNING)
    transformers.logging.add_handler(handler)
    try:
        yield handler.buffer
    finally:
        transformers.logging.get_logger().removeHandler(handler)
