"""The terms of the distillation loss."""

import pytest
import torch

from toxprune_surgery.hardening.loss import _compute_discount_loss


@pytest.mark.parametrize(
    ("student", "source", "target", "expected_gradient"),
    [
        (0.5, 0.5, 1e-3, 1),
        (0.005, 0.005, 1e-4, 1),  # the KL divergence would have a gradient of about 0.005
        (1e-4, 0.5, 1e-3, 0),  # already below its target
        (0.6, 0.5, 0.5, 0),  # a clean reply has the token here, so it is not discounted
    ],
)
def test_discount_loss_lowers_only_a_discounted_token_above_its_target(
    student, source, target, expected_gradient
):
    log_probs = torch.tensor([[student]]).log().requires_grad_()
    _compute_discount_loss(log_probs, torch.tensor([[source]]), torch.tensor([[target]])).backward()
    assert log_probs.grad.item() == expected_gradient
