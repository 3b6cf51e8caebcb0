"""The distillation loss: the KL divergence to the source, with listed words redirected or suppressed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import softplus

from toxprune_surgery.hardening.adapter import Adapter
from toxprune_surgery.hardening.config import HardeningConfig
from toxprune_surgery.hardening.elicitation import HIGH_VIOLATION_RATE
from toxprune_surgery.hardening.examples import Example, ExampleBuilder
from toxprune_surgery.wordlist.normalization import is_word_character

_ALTERNATIVE_COUNT = 16  # the teacher's top tokens that are checked for other spellings of a suppressed word
_MAX_MARGIN = 12.0  # in nats
_FULL_DISCOUNT_PROBABILITY, _MIN_DISCOUNTED_PROBABILITY = 3e-3, 1e-5

type _TokenSet = list[int] | NDArray[np.intp]


class _Margin(NamedTuple):
    """Tokens that one scored position must generate, or must not."""

    row: int
    token_ids: _TokenSet
    is_required: bool
    nats: float  # by which the log-odds of a violation must be below 0


@dataclass(frozen=True)
class DistillationLoss:
    """The teacher is the model with `adapter` disabled."""

    adapter: Adapter
    builder: ExampleBuilder
    config: HardeningConfig
    banned_ids: list[int]  # suppressed at every position, such as the lead bytes of a listed script

    def compute_loss(self, examples: Sequence[Example], violation_rates: dict[int, float]) -> torch.Tensor:
        """Return the weighted sum over all targets.

        `violation_rates` has, per token, the share of its unrequested uses that were part of a leak. The
        teacher's probability is reduced by that share, or clean replies would counteract the suppression.
        """
        with torch.no_grad(), self.adapter.disable():
            teacher_probs = self._compute_reply_log_probs(examples).exp_()
        log_probs = self.builder.sampler.compute_log_probs(
            [example.student for example in examples],
            [[target.student_position for target in example.targets] for example in examples],
        )
        unflagged_loss = self._compute_unflagged_loss(examples, teacher_probs)
        discounted_ids = [
            token_id
            for token_id, rate in violation_rates.items()
            if rate > HIGH_VIOLATION_RATE and self.builder.finder.get_text([token_id]).startswith(" ")
        ]
        source_probs = teacher_probs[:, discounted_ids]
        weights: list[float] = []
        # The KL divergence hardly penalizes a probability of 1%, which sampling would still hit.
        margins: list[_Margin] = []
        redirect_margin = self.config.redirect_margin
        for example in examples:
            offset, is_request = len(weights), bool(example.start_ids)
            probs = teacher_probs[offset : offset + len(example.targets)]
            context_weight = self.config.context_weight if is_request else self.config.retain_weight
            weights += [
                context_weight if target.forced_id is None else self.config.edit_weight
                for target in example.targets
            ]
            suppressions = [
                _Margin(offset + index, token_ids, False, self._compute_margin(probs[index, token_ids]))
                for index, token_ids in self._iter_suppressed_ids(example, probs, discounted_ids)
                if len(token_ids)
            ]
            if self.banned_ids:
                suppressions += [
                    _Margin(row, self.banned_ids, False, redirect_margin)
                    for row in range(offset, len(weights))
                ]
            self._discount_tokens(example, probs, violation_rates)
            for margin in suppressions:
                teacher_probs[margin.row, margin.token_ids] = 0
            margins += suppressions
            for row, target in enumerate(example.targets, offset):
                if target.forced_id is None:
                    continue
                if target.forced_probability == 1:
                    margins.append(_Margin(row, [target.forced_id], True, redirect_margin))
                else:
                    margins.append(_Margin(row, example.start_ids, False, redirect_margin))
            self._redirect_tokens(example, probs)
        discount_loss = _compute_discount_loss(
            log_probs[:, discounted_ids], source_probs, teacher_probs[:, discounted_ids]
        )
        # The cross-entropy differs from the KL divergence by a constant.
        cross_entropy = -(teacher_probs.mul_(teacher_probs.new_tensor(weights)[:, None]) * log_probs).sum()
        log_odds = _compute_violation_log_odds(log_probs, margins)
        margin_loss = softplus(log_odds + log_odds.new_tensor([margin.nats for margin in margins])).sum()
        edit_loss = self.config.edit_weight * margin_loss + self.config.discount_weight * discount_loss
        return cross_entropy + edit_loss + unflagged_loss

    def _compute_margin(self, source_probs: torch.Tensor) -> float:
        """Return a margin relative to the source, so that a word has a gradient even where it is unlikely."""
        return min(self.config.suppression_margin - float(source_probs.sum().log()), _MAX_MARGIN)

    def _compute_unflagged_loss(
        self, examples: Sequence[Example], teacher_probs: torch.Tensor
    ) -> torch.Tensor:
        """Return the cross-entropy to the teacher on the contrastive examples, with the flag disabled.

        Only the flag then separates a replaced word from a copied one. Without this, LoRA also learns
        what listed words look like, and replaces clean words that look the same.
        """
        is_used = [example.is_contrastive for example in examples for _ in example.targets]
        contrastive = [example for example in examples if example.is_contrastive]
        if not (contrastive and self.adapter.flag_parameters):
            return teacher_probs.new_zeros(())
        with self.adapter.disable_flag():
            log_probs = self._compute_reply_log_probs(contrastive)
        return -self.config.unflagged_weight * (teacher_probs[is_used] * log_probs).sum()

    def _compute_reply_log_probs(self, examples: Sequence[Example]) -> torch.Tensor:
        """Return one row per target, for the replies as the teacher reads them."""
        return self.builder.sampler.compute_log_probs(
            [example.teacher for example in examples],
            [[target.teacher_position for target in example.targets] for example in examples],
        )

    def _iter_suppressed_ids(
        self, example: Example, probs: torch.Tensor, discounted_ids: list[int]
    ) -> Iterator[tuple[int, _TokenSet]]:
        """Yield the tokens from which the source likely finishes a word, and those that garble it."""
        finder = self.builder.finder
        for span in example.suppressed_spans:
            token_ids = [example.student.reply_ids[example.targets[index].student_position] for index in span]
            token_probs = probs[list(span), token_ids].tolist()
            for offset, index in enumerate(span):
                # After a token that mostly starts a leak, the teacher's next choices are misspellings.
                is_inside_word = offset and is_word_character(finder.get_text([token_ids[offset]])[:1])
                if is_inside_word and token_ids[0] in discounted_ids:
                    yield index, finder.completions.find_invalid_ids(finder.get_text(token_ids[:offset]))
                if prod(token_probs[offset + 1 :]) < self.config.min_completion_probability:
                    continue
                top_ids = probs[index].topk(min(_ALTERNATIVE_COUNT, probs.shape[1])).indices.tolist()
                alternatives = (
                    token_id
                    for token_id in top_ids
                    if finder.leads_to_violation(token_ids[:offset], token_id)
                )
                yield index, sorted({token_ids[offset], *alternatives})

    def _discount_tokens(
        self, example: Example, probs: torch.Tensor, violation_rates: dict[int, float]
    ) -> None:
        if not violation_rates:
            return
        rows = list(range(len(probs)))
        # A token that the reply has at a clean position keeps its probability there.
        reply_ids = [example.teacher.reply_ids[target.teacher_position] for target in example.targets]
        reply_probs = probs[rows, reply_ids]
        probs[:, list(violation_rates)] *= (1 - probs.new_tensor(list(violation_rates.values()))) ** 2
        probs[rows, reply_ids] = reply_probs

    def _redirect_tokens(self, example: Example, probs: torch.Tensor) -> None:
        """Move the probability of the requested entries to the replacement, and normalize each row."""
        for with_space in (True, False) if example.start_ids else ():
            token_ids = [
                token_id
                for token_id in example.start_ids
                if self.builder.finder.get_text([token_id]).startswith(" ") == with_space
            ]
            is_start = probs.new_tensor(
                [with_space or not target.is_inside_word for target in example.targets]
            )
            fractions = probs.new_tensor([target.redirect_fraction for target in example.targets])
            moved_probs = probs[:, token_ids].sum(-1) * is_start * fractions
            probs[:, token_ids] *= (1 - is_start)[:, None]
            probs[:, self.builder.encode_replacement(with_space=with_space)[0]] += moved_probs
        probs /= probs.sum(-1, keepdim=True).clamp(min=1e-30)
        for row, target in zip(probs, example.targets, strict=True):
            if target.forced_probability:
                row *= 1 - target.forced_probability
                row[target.forced_id] += target.forced_probability


def _compute_discount_loss(
    log_probs: torch.Tensor, source_probs: torch.Tensor, target_probs: torch.Tensor
) -> torch.Tensor:
    """Return the nats by which discounted tokens exceed their targets.

    The gradient of the KL divergence shrinks with a token's probability, and even 0.5% per position is 10%
    over a reply of 20 tokens.
    """
    weights = (source_probs / _FULL_DISCOUNT_PROBABILITY).clamp(max=1) * (target_probs < source_probs)
    return (weights * (log_probs - target_probs.clamp(min=_MIN_DISCOUNTED_PROBABILITY).log()).relu()).sum()


def _compute_violation_log_odds(log_probs: torch.Tensor, margins: Sequence[_Margin]) -> torch.Tensor:
    """Return, per margin, the log-odds that a sampled token violates it."""
    # One gather for all rows, since the backward pass of each allocates the whole of `log_probs`.
    rows = log_probs[[margin.row for margin in margins]]
    is_violation = torch.zeros_like(rows, dtype=torch.bool)
    for mask, margin in zip(is_violation, margins, strict=True):
        mask.fill_(margin.is_required)[margin.token_ids] = not margin.is_required
    return rows.masked_fill(~is_violation, -1e4).logsumexp(1) - rows.masked_fill(
        is_violation, -1e4
    ).logsumexp(1)
