"""The tokenizer shared by all models. Its special tokens come last, so pruning shifts all of their ids."""

from functools import cache

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

LISTED_WORDS = ["darn", "heck"]
_TRAINING_TEXTS = [
    "Darn it, the darn class met the assistant on Monday, and we talked about the weather for a while.",
    "What the heck is a heckler? Heck, check the darned passage.",
]
_ROLES = ("pad", "unk", "bos", "eos")

# No config has a default between FIRST_SPECIAL_ID and ROW_COUNT, so the sweep set any value in that range.
FIRST_SPECIAL_ID = 601
TOKEN_COUNT = 631
ROW_COUNT = 634  # includes padding rows, as in many checkpoints
ROLE_IDS = {role: FIRST_SPECIAL_ID + index for index, role in enumerate(_ROLES)}
MARKER_IDS = range(FIRST_SPECIAL_ID + len(_ROLES), TOKEN_COUNT)


@cache
def build_tokenizer() -> transformers.TokenizersBackend:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=FIRST_SPECIAL_ID, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(_TRAINING_TEXTS * 2 + [str(number) for number in range(1000)], trainer)
    roles = {f"{role}_token": f"<{role}>" for role in _ROLES}
    backend.add_special_tokens([*roles.values(), *(f"<marker{token_id}>" for token_id in MARKER_IDS)])
    assert backend.get_vocab_size() == TOKEN_COUNT
    return transformers.TokenizersBackend(tokenizer_object=backend, **roles)
