"""Render the sweep's outcomes as docs/support.md."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from importlib.metadata import version

import transformers

from scripts.sweep.trial import Outcome, Verdict
from toxprune_surgery.checkpoint.transformers_metadata import load_transformers_metadata

_INTRO = """\
# Supported models

Look for your `model_type` from `config.json`. ToxPrune finds vocabulary tensors by name and shape, so it also
prunes unlisted types, and refuses where it is unsure.

## Method

`make sweep` wrote this page with ToxPrune {toxprune_version}. It prunes a tiny random model of every causal,
encoder-decoder, masked, image-to-text and speech-to-text type in transformers {transformers_version}
on the CPU, with ids moved and kept.

A type is *exact* if stock transformers loads the output with no missing weight, resolves each config id to
the same token, and gives kept tokens the same log-probabilities within 1e-5, and if `verify` passes. A type
counts as its worst class. Image and audio encoders are loaded, but mostly not run.
"""
_QUANTIZED_SECTION = """\
## Quantized checkpoints

| Vocabulary tensors | Result |
| --- | --- |
| Plain, as GPTQ, AWQ, bitsandbytes and FP8 usually leave them | Pruned; the quantized layers are copied |
| Packed within each row (MLX), or with one scale per row | Pruned, with their scales |
| Packed or scaled across rows | Refused: prune first, then quantize |

These are tested on files with each format's names, shapes and dtypes, not by running its kernels.
"""


def render_page(outcomes: dict[str, Outcome]) -> str:
    built_outcomes = {
        name: outcome for name, outcome in outcomes.items() if outcome.verdict != Verdict.NOT_BUILT
    }
    python_tokenizer_types = {
        name for name, outcome in built_outcomes.items() if _is_refused_as_published(name, outcome)
    }
    exact_types = {name for name, outcome in built_outcomes.items() if outcome.verdict == Verdict.EXACT}
    unbuilt_types = outcomes.keys() - built_outcomes.keys()
    sections = [
        _INTRO.format(toxprune_version=version("toxprune"), transformers_version=transformers.__version__),
        _render_refusals(built_outcomes),
        _render_kept_ids(built_outcomes),
        _render_conditions(built_outcomes, python_tokenizer_types),
        _QUANTIZED_SECTION,
        _render_verification(built_outcomes),
        "## Exact, and ids move by default\n",
        _render_name_list("", exact_types - python_tokenizer_types),
        "## Not built\n",
        _render_name_list(
            "These are untested, because they need another package or the sweep cannot build a tiny one: ",
            unbuilt_types,
        ),
    ]
    return "\n".join(sections)


def _is_refused_as_published(name: str, outcome: Outcome) -> bool:
    """Return whether the type is exact only with a tokenizer.json, which its checkpoints usually lack.

    The sweep gives every type a tokenizer.json, but prune rejects a checkpoint that is published without one.
    """
    metadata = load_transformers_metadata()
    has_python_tokenizer = metadata["models"].get(name, {}).get("tokenizer") in metadata["python_tokenizers"]
    is_exact = outcome.verdict in (Verdict.EXACT, Verdict.KEEP_IDS)
    return is_exact and has_python_tokenizer


def _render_table(
    built_outcomes: dict[str, Outcome], heading: str, get_cell_text: Callable[[Outcome], str]
) -> str:
    groups = defaultdict(list)
    for name, outcome in built_outcomes.items():
        if text := get_cell_text(outcome):
            groups[text].append(name)
    rows = [f"| {_format_names(names)} | {text} |\n" for text, names in groups.items()]
    return f"| Types | {heading} |\n| --- | --- |\n" + "".join(rows)


def _render_refusals(built_outcomes: dict[str, Outcome]) -> str:
    introduction = (
        "## Refusals\n\nA message that names `--keep-ids` or `--move-ids` comes only with that option.\n\n"
    )
    return introduction + _render_table(built_outcomes, "Message", lambda outcome: outcome.reason)


def _render_kept_ids(built_outcomes: dict[str, Outcome]) -> str:
    introduction = (
        "## Exact, and ids stay by default\n\n[Serving](serve.md#ids-move-or-stay) has the rules.\n\n"
    )
    return introduction + _render_table(
        built_outcomes, "Ids stay since", lambda outcome: outcome.keep_ids_reason
    )


def _render_conditions(built_outcomes: dict[str, Outcome], python_tokenizer_types: Iterable[str]) -> str:
    return "\n".join([
        "## Conditions\n",
        _render_name_list(
            "The sweep gives every model the same `tokenizer.json`. These types usually come with a "
            "tokenizer written in Python, and such a checkpoint is refused: ",
            python_tokenizer_types,
        ),
        _render_name_list(
            "These count positions from their pad id, and were measured with that id before every removed "
            "token. If it would move, their ids stay: ",
            (name for name, outcome in built_outcomes.items() if outcome.low_pad_id),
        ),
    ])  # fmt: skip


def _render_verification(built_outcomes: dict[str, Outcome]) -> str:
    types_by_scope = defaultdict(list)
    for name, outcome in built_outcomes.items():
        types_by_scope[outcome.verification_scope].append(name)
    return (
        "## Verification of large models\n\n"
        "Above 1 GB, `--verify model` loads one layer of each stack.\n\n"
        "| What runs | Types |\n| --- | --- |\n"
        "| The first layer | All but those below |\n"
        f"| The embedding and the head, as the model needs an image, audio or all its layers "
        f"| {_format_names(types_by_scope['embedding and head'])} |\n"
        f"| The whole model, which cannot be truncated | {_format_names(types_by_scope['whole model'])} |\n"
    )


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _render_name_list(introduction: str, names: Iterable[str]) -> str:
    return textwrap.fill(f"{introduction}{_format_names(names)}.", 110, break_on_hyphens=False) + "\n"
