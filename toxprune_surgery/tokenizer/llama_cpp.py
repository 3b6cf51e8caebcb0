"""The probe text that llama.cpp's converter uses to identify a tokenizer."""

from toxprune_surgery.tokenizer.vocabulary import Vocabulary

# The converter hashes this text's token ids, so the text must match llama.cpp's exactly.
PROBE_TEXT = (
    "\n \n\n \n\n\n \t \t\t \t\n  \n   \n    \n     \n🚀 (normal) 😶\u200d🌫\ufe0f (multiple emojis "
    "concatenated) ✅ 🦙🦙 3 33 333 3333 33333 333333 3333333 33333333 3.3 3..3 3...3 "
    "កាន់តែពិសេសអាច😁 ?我想在apple工作1314151天～ ------======= нещо на Български "
    "''''''```````\"\"\"\"......!!!!!!?????? I've been 'told he's there, 'RE you sure? 'M not sure I'll "
    "make it, 'D you like some tea? We'Ve a'lL"
)


def is_probed(vocabulary: Vocabulary) -> bool:
    """Whether the converter hashes this type of tokenizer. It reads a SentencePiece model directly."""
    return vocabulary.is_byte_level or vocabulary.algorithm == "WordPiece"
