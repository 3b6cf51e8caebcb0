"""Choose the output's tokenizer class.

Most classes rebuild their pipeline on loading and drop `ignore_merges`. The generic class preserves it, so
it replaces any class that provably adds nothing except default special tokens.
"""

from fnmatch import fnmatch

from toxprune_surgery.tokenizer.vocabulary import Json, iter_pipeline_steps
from toxprune_surgery.utils.errors import ToxPruneError

# The only class name for which both transformers 4 and 5 load tokenizer.json unchanged.
GENERIC_CLASS = "PreTrainedTokenizerFast"
GENERIC_CLASS_NAMES = ("TokenizersBackend", "PreTrainedTokenizer", "MistralCommonBackend")
_BPE_SETTINGS = (
    "dropout",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "byte_fallback",
    "ignore_merges",
)


def resolve_tokenizer_class(
    spec: Json, config: Json, model_config: Json, repo_id: str | None, transformers_metadata: Json
) -> tuple[Json, bool]:
    """Return the output's tokenizer config, and whether transformers will load tokenizer.json unchanged.

    `spec`, `config` and `model_config` are the source's tokenizer.json, tokenizer_config.json and
    config.json.
    """
    if config.get("auto_map"):
        return config, False
    model_metadata = transformers_metadata["models"].get(model_config.get("model_type"), {})
    is_class_forced = model_metadata.get("forces_tokenizer")
    if any(fnmatch((repo_id or "").lower(), pattern) for pattern in transformers_metadata["generic_repos"]):
        return config | {"tokenizer_class": GENERIC_CLASS}, not is_class_forced
    declared_class = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    class_name = _predict_auto_class(spec, declared_class, model_metadata)
    if class_name in transformers_metadata["python_tokenizers"]:
        raise create_python_tokenizer_error(class_name)
    if class_name in GENERIC_CLASS_NAMES:
        return config, True
    class_metadata = transformers_metadata["plain_tokenizers"].get(class_name)
    # Token classification models are loaded with add_prefix_space=True, which the generic class ignores.
    architectures = model_config.get("architectures") or ()
    is_token_classifier = any(str(name).endswith("TokenClassification") for name in architectures)
    if (
        not class_metadata
        or is_token_classifier
        or is_class_forced
        or not _is_equivalent_to_class(spec, config, class_metadata)
    ):
        return config, False
    return class_metadata["settings"] | config | {"tokenizer_class": GENERIC_CLASS}, True


def create_python_tokenizer_error(class_name: str) -> ToxPruneError:
    return ToxPruneError(
        f"The tokenizer ({class_name}) is written in Python and reads no tokenizer.json, so its vocabulary "
        "cannot be rewritten. Convert it to a fast tokenizer first."
    )


def describe_pipeline(spec: Json) -> Json:
    """Return the settings that determine ids and decoded text, except vocabulary and post-processor."""
    pre_tokenizer_steps = [
        {"use_regex": True} | step | {"trim_offsets": None}
        for step in iter_pipeline_steps(spec.get("pre_tokenizer"))
    ]
    return {
        "normalizer": list(iter_pipeline_steps(spec.get("normalizer"))),
        "pre_tokenizer": pre_tokenizer_steps,
        "decoder": [step["type"] for step in iter_pipeline_steps(spec.get("decoder"))],
        "model": [key for key in _BPE_SETTINGS if spec["model"].get(key)],
    }


def get_special_token_processors(spec: Json) -> list[str]:
    """Return the types of the post-processors that add special tokens."""
    steps = iter_pipeline_steps(spec.get("post_processor"))
    return [step["type"] for step in steps if "sep" in step or step.get("special_tokens")]


def _predict_auto_class(spec: Json, declared_class: str | None, model_metadata: Json) -> str:
    """Return the name of the class that AutoTokenizer selects."""
    registered_class: str | None = model_metadata.get("tokenizer")
    if (
        not declared_class
        or model_metadata.get("forces_tokenizer")
        or registered_class in GENERIC_CLASS_NAMES
    ):
        return registered_class or GENERIC_CLASS_NAMES[0]
    is_byte_level = any(
        step["type"] == "ByteLevel" for step in iter_pipeline_steps(spec.get("pre_tokenizer"))
    )
    class_name = declared_class.removesuffix("Fast")
    return GENERIC_CLASS_NAMES[0] if class_name == "LlamaTokenizer" and is_byte_level else class_name


def _is_equivalent_to_class(spec: Json, config: Json, class_metadata: Json) -> bool:
    """Whether tokenizer.json defines the same pipeline that the class builds on loading."""
    pipeline = describe_pipeline(spec)
    # The class drops these two on loading, although the model was trained with them.
    pipeline["pre_tokenizer"] = [step for step in pipeline["pre_tokenizer"] if step["type"] != "Digits"]
    pipeline["model"] = [setting for setting in pipeline["model"] if setting != "ignore_merges"]
    return (
        pipeline == class_metadata["pipeline"]
        and not config.get("add_prefix_space")
        and class_metadata["framing"] in (None, get_special_token_processors(spec))
    )
