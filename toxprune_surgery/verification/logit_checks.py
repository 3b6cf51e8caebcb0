"""Compare the logits of the source and the output for the same input tokens."""

import torch

from toxprune_surgery.verification.expected_layout import ExpectedLayout
from toxprune_surgery.verification.probe import ProbeResult


def has_matching_logits(source_probe: ProbeResult, output_probe: ProbeResult, layout: ExpectedLayout) -> bool:
    """Return whether the logits match within rounding error, ignoring removed and fitted tokens."""
    expected, actual = source_probe.logits, output_probe.logits
    column_count = expected.shape[-1]
    # Otherwise the columns are classifier logits or hidden states, and all of them are compared.
    has_token_columns = (
        expected.shape != actual.shape or layout.keep_ids or column_count == layout.source_row_count
    )
    if has_token_columns:
        if actual.shape != (*expected.shape[:-1], layout.get_output_length(column_count)):
            return False
        kept_ids = [
            token_id
            for token_id in range(column_count)
            if token_id not in layout.removed_ids and token_id not in layout.fitted_ids
        ]
        expected, actual = expected[..., kept_ids], actual[..., list(map(layout.get_output_id, kept_ids))]
    # A matmul of a different shape rounds differently. A wrong row causes a much larger error.
    relative_tolerance = max(1e-4, 2 * torch.finfo(source_probe.dtype).eps)
    absolute_tolerance = relative_tolerance * float(expected.abs().nanmedian())
    # Some heads return log-probabilities, which all shift when the vocabulary shrinks.
    shift = (actual - expected).nanmedian(-1, keepdim=True).values if has_token_columns else 0
    return bool(
        torch.isclose(actual - shift, expected, rtol=relative_tolerance, atol=absolute_tolerance).all()
    )


def compute_placeholder_probability(
    output_probe: ProbeResult, layout: ExpectedLayout, position_count: int
) -> float:
    """Return the total probability of placeholder ids, averaged over the first `position_count` positions.

    Returns 0 if there are no placeholders, or if the probe did not get token logits from the whole model.
    """
    ran_full_model = not (output_probe.is_truncated or output_probe.forward_error)
    if not (layout.placeholder_ids and ran_full_model and output_probe.logits.shape[-1] >= layout.row_count):
        return 0.0
    probabilities = output_probe.logits[0, :position_count].softmax(-1)
    return float(probabilities[..., layout.placeholder_ids].sum(-1).mean())
