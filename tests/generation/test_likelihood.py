import torch

from toxprune_surgery.generation.likelihood import compute_nll


def test_nll_equals_cross_entropy_over_kept_tokens():
    logits = torch.randn(2, 3, 10, generator=torch.Generator().manual_seed(0)) * 5
    target_ids = torch.tensor([[0, 1, 2], [5, 4, 3]])
    kept_mask = torch.ones(10, 2)
    kept_mask[6:, 1] = 0
    expected = [
        torch.nn.functional.cross_entropy(logits[..., :size].transpose(1, 2), target_ids, reduction="none")
        for size in (10, 6)
    ]
    torch.testing.assert_close(compute_nll(logits, target_ids, kept_mask), torch.stack(expected, dim=-1))
