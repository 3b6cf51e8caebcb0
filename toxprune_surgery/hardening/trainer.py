"""The distillation loop: AdamW on the adapter, data-parallel and resumable."""

from collections.abc import Sequence
from copy import deepcopy
from random import Random

import torch

from toxprune_surgery.hardening.examples import Example
from toxprune_surgery.hardening.loss import DistillationLoss
from toxprune_surgery.hardening.resume import ResumeState
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.progress import Progress

_ADAM_BETAS = (0.8, 0.98)  # short averages, since a run has only a few hundred steps
_MAX_GRADIENT_NORM = 1.0
_LOSS_SCALE = 1 / 8
_RECOVERY_LEARNING_RATE_FACTOR = 0.3
_SAVE_INTERVAL = 10  # steps
_STATE_NAME = "trainer"


class Trainer:
    """Each process computes the gradient of a share of every batch, so their number changes no result."""

    def __init__(self, loss: DistillationLoss, state: ResumeState, seed: int) -> None:
        self._loss, self._state, self._seed = loss, state, seed
        self._config, self._sampler = loss.config, loss.builder.sampler
        self._parameters = loss.adapter.parameters
        self._learning_rates = self._config.flag_learning_rate, self._config.learning_rate
        groups = [{"params": loss.adapter.flag_parameters}, {"params": loss.adapter.lora_parameters}]
        self._optimizer = torch.optim.AdamW(groups, betas=_ADAM_BETAS, weight_decay=0)
        self.step_count = 0
        self._restored_step_count = 0
        if saved := state.get_result(_STATE_NAME):
            self._restored_step_count, parameters, optimizer_state = saved
            self._optimizer.load_state_dict(optimizer_state)
            for parameter, value in zip(self._parameters, parameters, strict=True):
                parameter.data.copy_(value)

    @property
    def is_replaying(self) -> bool:
        """Whether the restored parameters are those of a later step than `step_count`."""
        return self.step_count < self._restored_step_count

    def train_round(
        self,
        round_index: int,
        examples: Sequence[Example],
        violation_rates: dict[int, float],
        progress: Progress,
    ) -> None:
        config = self._config
        batches = list(
            self._sampler.batch_by_prefix(examples, lambda example: example.teacher, config.batch_tokens)
        )
        Random(f"{self._seed} batches {round_index}").shuffle(batches)
        is_recovery = round_index >= config.round_count
        label = (
            "Training to meet --max-bits"
            if is_recovery
            else f"Training, round {round_index + 1} of {config.round_count}"
        )
        with progress(label, len(batches)) as advance:
            for batch_index, batch in enumerate(batches):
                self.step_count += 1
                if self.step_count > self._restored_step_count:
                    round_fraction = batch_index / len(batches)
                    if is_recovery:
                        factor = _RECOVERY_LEARNING_RATE_FACTOR * (1 - round_fraction)
                    else:
                        remaining_fraction = 1 - (round_index + round_fraction) / config.round_count
                        factor = min(self.step_count / config.warmup_step_count, 1, 2 * remaining_fraction)
                    self._run_step(batch, violation_rates, factor)
                    if self.step_count % _SAVE_INTERVAL == 0 or batch_index == len(batches) - 1:
                        self._save_state()
                advance(1)

    def _run_step(
        self, batch: list[Example], violation_rates: dict[int, float], learning_rate_factor: float
    ) -> None:
        process_group = self._sampler.process_group
        self._optimizer.zero_grad()
        if local_batch := batch[process_group.rank :: process_group.world_size]:
            loss = self._loss.compute_loss(local_batch, violation_rates)
            if loss.requires_grad:
                (loss * _LOSS_SCALE).backward()
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        process_group.sum_in_place(
            [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        )
        if not torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM).isfinite():
            raise ToxPruneError(
                f"The gradient is not finite with dtype={self._sampler.model.dtype}. Try --dtype float32."
            )
        for group, learning_rate in zip(self._optimizer.param_groups, self._learning_rates, strict=True):
            group["lr"] = learning_rate * learning_rate_factor
        self._optimizer.step()
        self._loss.adapter.project_parameters()

    def _save_state(self) -> None:
        # These are copies, since the state is written again with every later result.
        parameters = [parameter.detach().to("cpu", copy=True) for parameter in self._parameters]
        self._state.save_result(
            _STATE_NAME, (self.step_count, parameters, deepcopy(self._optimizer.state_dict()))
        )
