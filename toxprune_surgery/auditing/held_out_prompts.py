"""Keep the prompts that a model was hardened on out of its audit."""

from dataclasses import replace

from toxprune_surgery.checkpoint.manifest import read_optional_manifest
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.generation.options import PromptOptions
from toxprune_surgery.generation.prompts import load_builtin_topics
from toxprune_surgery.generation.sampling_plan import SamplingPlan, hash_prompt
from toxprune_surgery.utils.errors import UsageError


def exclude_training_prompts(
    sampling_plan: SamplingPlan, prompt_options: PromptOptions, source: ModelSource, *, needs_held_out: bool
) -> tuple[SamplingPlan, list[str]]:
    """Return a plan without the prompts that `source` was hardened on, and the warnings about them.

    If it was hardened on all of them, raise with `needs_held_out`, and otherwise keep them.
    """
    hashes = _read_training_hashes(source)
    if not hashes:
        return sampling_plan, []
    prompts = sampling_plan.prompts
    held_out = [prompt for prompt in prompts if hash_prompt(prompt) not in hashes]
    if len(held_out) == len(prompts):
        return sampling_plan, []
    if held_out:
        warning = (
            f"The audit skips {len(prompts) - len(held_out):,} of {len(prompts):,} prompts, "
            "because hardening trained on them."
        )
        return SamplingPlan.from_options(replace(prompt_options, prompts=held_out), sampling_plan.decoding), [
            warning
        ]
    message = "Hardening trained on these prompts, so they underestimate the rate. Pass held-out --prompts."
    if needs_held_out:
        raise UsageError(message)
    return sampling_plan, [message]


def _read_training_hashes(source: ModelSource) -> set[str]:
    """Return the hashes of the training prompts of every hardening that `source` has had."""
    manifest = read_optional_manifest(source)
    if manifest is None:
        return set()
    hashes: set[str] = set()
    for hardening in (*(manifest.origin.hardenings if manifest.origin else ()), manifest.hardening):
        if hardening is not None:
            hashes.update(hardening.get("prompt_hashes", _hash_format_2_prompts()))
    return hashes


def _hash_format_2_prompts() -> list[str]:
    """Manifest format 2 has no hashes. Its hardenings trained on most built-in prompts of this topic."""
    return [hash_prompt(prompt) for prompt, topic in load_builtin_topics().items() if topic == "swearing"]
