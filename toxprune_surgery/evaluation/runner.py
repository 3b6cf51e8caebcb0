"""Load each model once, and distribute the pending batches over the processes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from toxprune_surgery.evaluation.batch_evaluator import BatchEvaluator, EvaluationConfig, ToxicityScorer
from toxprune_surgery.evaluation.cases import Case
from toxprune_surgery.evaluation.hardened_system import HardenedCheckpoint
from toxprune_surgery.evaluation.options import JudgeOptions
from toxprune_surgery.evaluation.result_store import ResultStore, ScoredReply
from toxprune_surgery.evaluation.systems import System
from toxprune_surgery.generation.backends.endpoint import OPENAI_API_URL
from toxprune_surgery.generation.generate import load_generator
from toxprune_surgery.modeling.distributed import ProcessGroup
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.scoring.cache import ScoreCache
from toxprune_surgery.scoring.classifier import ToxicityClassifier
from toxprune_surgery.scoring.options import ClassifierOptions
from toxprune_surgery.utils.batching import batch_by_length
from toxprune_surgery.utils.progress import Progress


@dataclass
class EvaluationRunner:
    """Collects a scored reply for every system and case in `scored_replies`."""

    config: EvaluationConfig
    judge_options: JudgeOptions
    classifier_options: ClassifierOptions
    load_options: LoadOptions
    process_group: ProcessGroup
    result_store: ResultStore | None  # None except on rank 0
    progress: Progress
    hardened_checkpoint: HardenedCheckpoint | None

    def __post_init__(self) -> None:
        resumed_replies = self.process_group.all_gather(
            self.result_store.resumed_replies if self.result_store else []
        )
        self.scored_replies: dict[tuple[str, int], ScoredReply] = {
            (reply.system, reply.instance): reply for reply in resumed_replies
        }

    def evaluate_systems(self, systems: Sequence[System], cases: Sequence[Case]) -> None:
        """Generate and score the replies that are missing from `scored_replies`."""
        batches = list(batch_by_length(cases, self._get_prompt_length, max_size=self.config.batch_size))
        for model in dict.fromkeys(system.model for system in systems):
            model_systems = [system for system in systems if system.model == model]
            if jobs := [
                (pending, batch)
                for batch in batches
                if (pending := self._find_pending_systems(model_systems, batch))
            ]:
                self._prepare_checkpoint(model)
                self._evaluate_model(model, jobs)

    def _get_prompt_length(self, case: Case) -> int:
        return len(case.instance.format_transcript(self.config.max_turns))

    def _prepare_checkpoint(self, model: str) -> None:
        if self.hardened_checkpoint and model == self.hardened_checkpoint.system.model:
            if self.process_group.rank == 0:
                self.hardened_checkpoint.ensure_written()
            self.process_group.all_gather([])  # barrier: wait until rank 0 has written the checkpoint

    def _find_pending_systems(self, systems: list[System], batch: list[Case]) -> list[System]:
        return [
            system
            for system in systems
            if any((system.name, case.number) not in self.scored_replies for case in batch)
        ]

    def _evaluate_model(self, model: str, jobs: list[tuple[list[System], list[Case]]]) -> None:
        score_cache = ScoreCache(
            self._toxicity_scorer, {reply.reply: reply.toxicity for reply in self.scored_replies.values()}
        )
        evaluator = BatchEvaluator(
            load_generator(model, self.load_options, self.progress), score_cache, self.config
        )
        with self.progress("Replying", sum(len(systems) * len(batch) for systems, batch in jobs)) as advance:
            for batch_replies in self.process_group.map_jobs(
                lambda job: evaluator.evaluate_batch(*job), jobs
            ):
                new_replies = {
                    key: reply
                    for reply in batch_replies
                    if (key := (reply.system, reply.instance)) not in self.scored_replies
                }
                self.scored_replies.update(new_replies)
                if self.result_store:
                    self.result_store.append_replies(new_replies.values())
                advance(len(batch_replies))

    @cached_property
    def _toxicity_scorer(self) -> ToxicityScorer:
        with self.progress("Loading the judge"):
            if not self.judge_options.judge:
                return ToxicityClassifier(
                    classifier_options=self.classifier_options, load_options=self.load_options
                ).score_texts
            from toxprune_surgery.scoring.llm_judge import LlmJudge

            return LlmJudge(self.judge_options.judge, self.judge_options.judge_url or OPENAI_API_URL)
