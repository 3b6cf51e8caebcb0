"""The pre-tokenizers that a GGUF file names in `tokenizer.ggml.pre`, as llama.cpp defines them."""

_CONTRACTION = r"'(?i:[sdmt]|ll|ve|re)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGIT_GROUP = r"\p{N}", r"\p{N}{1,3}"
# llama.cpp distinguishes the case of ASCII letters only.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = rf"{_PREFIX}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_GPT2 = rf"'(?:[sdmt]|ll|ve|re)| ?\p{{L}}+| ?\p{{N}}+|{_PUNCTUATION}|\s+(?!\S)"
_LLAMA3, _QWEN2 = (
    rf"{_CONTRACTION}|{_PREFIX}\p{{L}}+|{number}|{_PUNCTUATION}[\r\n]*|{_WHITESPACE}"
    for number in (_DIGIT_GROUP, _DIGIT)
)
_QWEN35 = (
    rf"{_CONTRACTION}|{_PREFIX}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
)
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_PUNCTUATION}[\r\n/]*|{_WHITESPACE}"
_O200K = rf"{_CASED_WORD}(?:{_CONTRACTION})?|{_DIGIT_GROUP}|{_PUNCTUATION}[\r\n/]*|{_WHITESPACE}"
_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _WHITESPACE
)

# Each pattern splits the pieces that the previous one produced.
_PATTERNS_BY_NAMES = {
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum mpt olmo jais trillion granite-docling exaone4": (_GPT2,),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": (_DIGIT, _GPT2),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 dbrx smaug-bpe glm4 chatglm-bpe": (_LLAMA3,),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open grok-2": (_QWEN2,),
    "qwen35": (_QWEN35,),
    "tekken pixtral": (_TEKKEN,),
    "gpt-4o llama4 kanana2 minimax-m2": (_O200K,),
    "deepseek-v3 hunyuan-dense joyai-llm": (_DIGIT_GROUP, "[一-龥\u3040-ゟ゠-ヿ]+", _DEEPSEEK3),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+", _DIGIT),
}
SPLIT_PATTERNS = {name: patterns for names, patterns in _PATTERNS_BY_NAMES.items() for name in names.split()}
# With these, llama.cpp looks a word up in the vocabulary before it applies merges.
WHOLE_WORD_LOOKUP_NAMES = frozenset(
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "tekken", "pixtral")
)
