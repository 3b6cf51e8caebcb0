"""Mask input in the chat templates of a GGUF model, whose tokenizer cannot have a normalizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

from toxprune_surgery.checkpoint.gguf.file_names import is_ollama_blob
from toxprune_surgery.checkpoint.gguf.modelfile import MODELFILE_NAME
from toxprune_surgery.checkpoint.manifest import InputMask, read_optional_manifest
from toxprune_surgery.checkpoint.reader import Checkpoint
from toxprune_surgery.masking.llama_cpp_template import build_masking_template
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.tokenizer.gguf_tokenizer import CHAT_TEMPLATE_KEY, get_chat_templates
from toxprune_surgery.utils.errors import UsageError
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.writer.input_mask import InputMasks, require_plain_text


@dataclass(frozen=True)
class GgufInputMasks(InputMasks):
    """The masked chat templates of a GGUF output. A record's hash is that of the default template."""

    templates: dict[str, str]  # by metadata key

    @classmethod
    def build(
        cls, checkpoint: Checkpoint, wordlist: WordList, replacement: str | None, load_options: LoadOptions
    ) -> GgufInputMasks | None:
        source = checkpoint.source
        manifest = read_optional_manifest(source)
        records = list(manifest.input_masks) if manifest else []
        if replacement is None:
            return cls([], records, None, False, load_options, {}) if records else None
        if source.modelfile_path or is_ollama_blob(source.gguf_names[0]):
            raise UsageError(
                "Ollama applies its own template, so --mask-input cannot apply to an Ollama model. Use "
                "--harden, or prune a plain GGUF file for llama.cpp."
            )
        require_plain_text(replacement, checkpoint)
        source_templates = get_chat_templates(source.read_gguf_part(source.gguf_names[0]).metadata)
        templates = {
            key: masked_template
            for key, template in source_templates.items()
            if (masked_template := build_masking_template(template, wordlist, replacement))
        }
        if CHAT_TEMPLATE_KEY not in templates:
            cause = (
                "cannot match a character class" if CHAT_TEMPLATE_KEY in source_templates else "is missing"
            )
            raise UsageError(
                f"In a GGUF model, --mask-input edits the chat template, which {cause}. Drop --mask-input."
            )
        digest = sha256(templates[CHAT_TEMPLATE_KEY].encode()).hexdigest()
        records.append(InputMask(wordlist.compute_digest(), replacement, digest))
        return cls([], records, None, True, load_options, templates)

    def update_files(self, files: Mapping[str, bytes], checkpoint: Checkpoint) -> dict[str, bytes]:
        """Omit the Modelfile: Ollama may skip the masks, or no longer recognize the template."""
        return {name: content for name, content in files.items() if name != MODELFILE_NAME}
