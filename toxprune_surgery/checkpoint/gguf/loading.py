"""Load a GGUF model into transformers, which dequantizes it, for `--harden`, `audit` and `generate`."""

import io
import math
from contextlib import redirect_stderr
from typing import Any

import orjson
import tokenizers
import transformers

from toxprune_surgery.checkpoint.gguf.configs import get_token_ids
from toxprune_surgery.checkpoint.reader import read_tokenizer
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.modeling.loading import load_model, wrap_transformers_errors
from toxprune_surgery.modeling.options import Dtype, LoadOptions
from toxprune_surgery.modeling.precision import get_total_memory_bytes
from toxprune_surgery.tokenizer.gguf_tokenizer import CHAT_TEMPLATE_KEY, KEY_PREFIX, SUPPRESS_KEY
from toxprune_surgery.utils.errors import ToxPruneError

_END_KEYS = [
    f"{KEY_PREFIX}{name}" for name in ("eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids")
]
# llama.cpp also ends a reply at these tokens, even if no key names them.
_END_TOKENS = (
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>",
    "<eos>", "<turn|>", "<|return|>", "<|call|>",
)  # fmt: skip
_SERVER_HINT = "To audit the file, serve it with llama-server and pass --url."


def load_gguf_model(source: ModelSource, load_options: LoadOptions) -> tuple[Any, Any]:
    """Return the model, and a tokenizer that encodes as llama.cpp does, which transformers' own may not."""
    if len(source.gguf_names) > 1:
        raise ToxPruneError(
            f"transformers cannot load {source}, a split GGUF. Join it with `llama-gguf-split --merge`. "
            + _SERVER_HINT
        )
    gguf_file = source.read_gguf_part(source.gguf_names[0])
    element_size = 4 if load_options.dtype in (Dtype.AUTO, Dtype.FLOAT32) else 2
    required_bytes = element_size * sum(math.prod(tensor.shape) for tensor in gguf_file.tensors)
    if required_bytes > get_total_memory_bytes():
        raise ToxPruneError(
            f"transformers needs {required_bytes / 1e9:,.0f} GB to dequantize {source}, more than "
            f"this machine has. --dtype bfloat16 takes half of float32. {_SERVER_HINT}"
        )
    definition, metadata = read_tokenizer(source, load_options), gguf_file.metadata
    directory, name = gguf_file.path.parent, gguf_file.path.name
    try:
        with wrap_transformers_errors(f"load {source}"):
            tokenizer = transformers.TokenizersBackend(
                tokenizer_object=tokenizers.Tokenizer.from_buffer(orjson.dumps(definition.spec)),
                chat_template=metadata.get(CHAT_TEMPLATE_KEY),
                **definition.config,
            )
            config = transformers.AutoConfig.from_pretrained(directory, gguf_file=name)
        with redirect_stderr(io.StringIO()):  # transformers' progress bar for GGUF cannot be disabled
            model = load_model(directory, load_options, config=config, gguf_file=name)
    except ToxPruneError as error:
        raise ToxPruneError(f"{error} {_SERVER_HINT}") from error
    token_ids = get_token_ids(metadata)
    end_ids = [token_ids.get(key) for key in _END_KEYS]
    end_ids = [item for value in end_ids for item in (value if isinstance(value, list) else [value])]
    end_ids += map(definition.vocabulary.token_to_id.get, _END_TOKENS)
    model.generation_config.eos_token_id = sorted({token_id for token_id in end_ids if token_id is not None})
    model.generation_config.suppress_tokens = metadata.get(SUPPRESS_KEY)
    return model, tokenizer
