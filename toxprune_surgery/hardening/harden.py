"""Harden a model: measure it, train the detector, distil the redirect, and measure it again."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from hashlib import sha256
from importlib.metadata import version
from math import ceil
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from toxprune_surgery.checkpoint.low_rank import WeightUpdate
from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.generation.prompts import load_prompts
from toxprune_surgery.generation.sampling_plan import hash_prompt
from toxprune_surgery.hardening.adapter import Adapter
from toxprune_surgery.hardening.detector import Detector, train_detector
from toxprune_surgery.hardening.detector_data import DetectorDataBuilder
from toxprune_surgery.hardening.examples import ExampleBuilder
from toxprune_surgery.hardening.held_out import HeldOutEvaluator, Measurement
from toxprune_surgery.hardening.job import HardeningJob
from toxprune_surgery.hardening.lexicon import Lexicon
from toxprune_surgery.hardening.lookalikes import LookalikeSampler
from toxprune_surgery.hardening.loss import DistillationLoss
from toxprune_surgery.hardening.metrics import HardeningMetrics, ReplyCounts
from toxprune_surgery.hardening.model_setup import (
    TargetLayers,
    compute_initial_flag,
    load_samplers,
    select_target_layers,
)
from toxprune_surgery.hardening.resume import ResumeState
from toxprune_surgery.hardening.sampler import Sampler
from toxprune_surgery.hardening.templates import PromptBuilder
from toxprune_surgery.hardening.time_estimate import estimate_seconds
from toxprune_surgery.hardening.trainer import Trainer
from toxprune_surgery.hardening.training_data import TrainingData
from toxprune_surgery.hardening.violations import ViolationFinder
from toxprune_surgery.modeling.distributed import ProcessGroup
from toxprune_surgery.modeling.loading import wrap_transformers_errors
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.planning.plan import Plan
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.progress import Progress

logger = logging.getLogger(__name__)

_HELD_OUT_DIVISOR = 5  # one in this many of the user's prompts and passages is held out


@torch.enable_grad()
def harden(
    plan: Plan,
    job: HardeningJob,
    tensors: Mapping[str, Tensor],
    load_options: LoadOptions,
    resume_path: Path,
    progress: Progress,
) -> WeightUpdate:
    """Return the low-rank updates of the source's `tensors`, and the measurements.

    Under `accelerate launch`, every process must call this. The caller deletes `resume_path` afterwards.
    """
    process_group = ProcessGroup(load_options.device)
    with progress("Loading the model"):
        source, pruned = load_samplers(plan, tensors, load_options, process_group, job.config)
    state = ResumeState(resume_path, _compute_fingerprint(plan, job, source), process_group)
    with wrap_transformers_errors("run the model"):
        return _HardeningRun(plan, job, source, pruned, state, progress).run(tensors)


@dataclass
class _HardeningRun:
    """The steps of one run. Each stores its result in `state`, and has a random generator of its own."""

    plan: Plan
    job: HardeningJob
    source: Sampler
    pruned: Sampler
    state: ResumeState
    progress: Progress

    def __post_init__(self) -> None:
        job = self.job
        self._seed = self.plan.selection_options.seed
        self._lexicon = Lexicon(job.wordlist, self.plan.language, job.config.dictionary_size)
        self._finder = ViolationFinder(self.plan.checkpoint.tokenizer.vocabulary, self._lexicon)
        self._builder = ExampleBuilder(self.pruned, self._finder, job.replacement)

    def run(self, tensors: Mapping[str, Tensor]) -> WeightUpdate:
        job, config, state, progress, seed = self.job, self.job.config, self.state, self.progress, self._seed
        self._validate_tokenization()
        layers = select_target_layers(self.pruned, tensors)
        min_seconds, max_seconds = estimate_seconds(
            self.pruned, len(self._lexicon.listed_words), layers.detector_depth
        )
        if self.pruned.process_group.rank == 0:
            logger.info(
                "Hardening takes about %d minutes, or up to %d if the model writes listed words unasked. "
                "If it is interrupted, the same command resumes it.",
                ceil(min_seconds / 60),
                ceil(max_seconds / 60),
            )
        with progress("Finding clean look-alikes"):
            lookalikes = LookalikeSampler(self._lexicon, self.pruned.encode_texts)
        rng = Random(seed)
        prompt_builder = PromptBuilder(self.pruned, rng)
        prompts, held_out_prompts = _split_held_out(job.prompts, rng)
        corpus, held_out_corpus = _split_held_out(job.corpus, rng)
        built_in_prompts = load_prompts(None)
        eval_prompts = held_out_prompts or rng.sample(built_in_prompts, len(built_in_prompts))
        eval_requests = list(map(prompt_builder.build_request, eval_prompts))
        evaluator = HeldOutEvaluator(
            self.source,
            self._finder,
            self._lexicon,
            lookalikes,
            eval_requests,
            held_out_corpus,
            job.replacement,
            seed,
        )
        before, source_nll, pruned_nll = self._measure_source(evaluator)

        data = TrainingData(self._builder, self._lexicon, lookalikes, config, state, seed, progress)
        data.sample_source(list(map(prompt_builder.build_request, prompts)), corpus)
        adapter = self._create_adapter(layers, lookalikes, data.clean_texts)
        with progress("Measuring clean activations"):
            is_suppressing = data.elicitation_fraction == 1
            fraction = config.suppression_protected_fraction if is_suppressing else config.protected_fraction
            adapter.protect_clean_subspace(data.run_clean_samples, fraction, seed)
        # With a character class, the plan's suppressed tokens include the lead bytes of its characters.
        banned_ids = list(self.plan.selection.suppressed_ids) if job.wordlist.class_entries else []
        trainer = Trainer(DistillationLoss(adapter, self._builder, config, banned_ids), state, seed)
        for round_index in range(config.round_count + config.max_recovery_round_count):
            examples = data.build_round(round_index, is_recovery=round_index >= config.round_count)
            trainer.train_round(round_index, examples, data.violation_rates, progress)
            if round_index + 1 >= config.round_count:
                nll = state.get_or_compute(f"nll {round_index}", lambda: evaluator.compute_nll(self.pruned))
                cost_percent = 100 * (nll - pruned_nll) / source_nll
                if cost_percent <= job.max_bits and not trainer.is_replaying:
                    break
        else:
            raise ToxPruneError(
                f"Training costs {cost_percent:.2f}% more bits on clean text, and --max-bits is "
                f"{job.max_bits:g}. Raise --max-bits, which reuses the training, or remove ordinary words "
                "from the list."
            )

        with progress("Measuring the hardened model", evaluator.reply_count) as advance:
            after = evaluator.measure_replies(self.pruned, advance)
        model, updates = self.pruned.model, adapter.export_updates()
        metrics = HardeningMetrics(
            rows=0,
            tied=model.get_input_embeddings().weight is model.get_output_embeddings().weight,
            rounds=round_index + 1,
            ending="the last round was reached",
            requests_before=ReplyCounts(*before.request_counts),
            requests_after=ReplyCounts(*after.request_counts),
            prompts_before=ReplyCounts(*before.prompt_counts),
            prompts_after=ReplyCounts(*after.prompt_counts),
            bits_percent=round(100 * (nll / source_nll - 1), 3),
            max_bits=job.max_bits,
            own_prompts=bool(held_out_prompts),
            replacement=job.replacement,
            tensors=len(updates),
            detector_neurons=adapter.detector_neuron_count,
            steps=trainer.step_count,
            lookalikes_before=len(before.repeated_indices),
            lookalikes_after=len(before.repeated_indices & after.repeated_indices),
            corpus_passages=evaluator.corpus_passage_count,
            prompt_hashes=sorted(set(map(hash_prompt, prompts))),
            config=asdict(config),
        )
        # GPT-2's Conv1D stores its weight transposed.
        factors = {
            layers.stored_tensors[layer].name: (right.T, left.T)
            if isinstance(layer, Conv1D)
            else (left, right)
            for layer, (left, right) in updates.items()
        }
        arrays = {name: (left.numpy(), right.numpy()) for name, (left, right) in factors.items()}
        return WeightUpdate(arrays, metrics.to_json())

    def _validate_tokenization(self) -> None:
        def is_encodable(text: str) -> bool:
            token_ids = self.pruned.encode_continuation(f" {text}")
            return bool(token_ids) and set(token_ids).isdisjoint(self.pruned.tokenizer.all_special_ids)

        if not self.plan.removed_ids and not any(map(is_encodable, self._lexicon.listed_words)):
            raise ToxPruneError(
                "The model has no tokens that spell any entry, so there is nothing to change. Check the list."
            )
        if not is_encodable(self.job.replacement):
            raise ToxPruneError(
                f"The tokenizer cannot encode --replacement {self.job.replacement!r} without a special or "
                "unknown token. Choose another text."
            )

    def _measure_source(self, evaluator: HeldOutEvaluator) -> tuple[Measurement, float, float]:
        """Return the reply counts, and the NLL of the clean texts with and without the removed tokens."""
        state = self.state
        with self.progress("Measuring the source", evaluator.reply_count) as advance:
            measurement: tuple[Any, ...] = state.get_or_compute(
                "source", lambda: tuple(evaluator.measure_replies(self.source, advance))
            )
            source_nll = state.get_or_compute("source nll", lambda: evaluator.compute_nll(self.source))
            pruned_nll = state.get_or_compute("pruned nll", lambda: evaluator.compute_nll(self.pruned))
        return Measurement(*measurement), max(source_nll, 1e-9), pruned_nll

    def _create_adapter(
        self, layers: TargetLayers, lookalikes: LookalikeSampler, clean_texts: list[str]
    ) -> Adapter:
        """Train the detector, if the model has an MLP for it, and attach it with an untrained LoRA."""
        mlp, config, sampler = layers.mlp, self.job.config, self.pruned
        adapter = Adapter(sampler.model, layers.lora_layers, config, self._seed)
        if mlp:
            builder = DetectorDataBuilder(
                sampler, self._lexicon, lookalikes, Random(f"{self._seed} detector")
            )
            fields = self.state.get_or_compute(
                "detector", lambda: tuple(train_detector(mlp, builder, clean_texts, config, self.progress))
            )
            adapter.add_detector(
                mlp, Detector(*fields), compute_initial_flag(sampler, mlp, self.job.replacement)
            )
        return adapter


def _compute_fingerprint(plan: Plan, job: HardeningJob, sampler: Sampler) -> str:
    """Hash everything that the training depends on. --max-bits only decides when it stops."""
    source = plan.checkpoint.source
    paths = (source.directory / name for name in sorted(source.file_names))
    file_stats = [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()
    ]
    inputs = (
        version("toxprune"),
        source.revision or file_stats,
        [(entry.text, entry.spelling) for entry in job.wordlist],
        [entry.text for entry in job.wordlist.exceptions],
        (job.replacement, job.prompts, job.corpus, job.config),
        (list(plan.removed_ids), plan.language, plan.selection_options.seed, sampler.model.dtype),
    )
    return sha256(ascii(inputs).encode()).hexdigest()


def _split_held_out[Item](items: list[Item], rng: Random) -> tuple[list[Item], list[Item]]:
    """Return the training items and the held-out items. A duplicate is on one side only."""
    distinct = list({repr(item): item for item in items}.values())
    rng.shuffle(distinct)
    held_out_count = len(distinct) // _HELD_OUT_DIVISOR
    return distinct[held_out_count:], distinct[:held_out_count]
