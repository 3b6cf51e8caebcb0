"""Greedy weighted set cover under several budgets."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import gt, sub


def solve_set_cover(
    targets: Sequence[tuple[Collection[int], float]],
    costs: Mapping[int, Sequence[float]],
    budgets: Sequence[float],
    min_benefit_ratio: float = 0.0,
    aggregate_costs: Callable[[Sequence[float]], float] = max,
) -> list[int]:
    """Select tokens in descending order of marginal benefit / cost, and return their ids in that order.

    Args:
        targets: (token ids, benefit) pairs. Selecting any one of the ids covers the target.
        costs: Each token's cost vector, with one component per budget.
        budgets: The maximum total cost in each component.
        min_benefit_ratio: A token is selected only if its benefit / cost exceeds this.
        aggregate_costs: Reduces a cost vector to the scalar cost in that ratio.
    """
    target_indices: defaultdict[int, list[int]] = defaultdict(list)
    for index, (token_ids, _) in enumerate(targets):
        for token_id in token_ids:
            target_indices[token_id].append(index)
    cover_counts = [0] * len(targets)
    remaining_benefits = [benefit for _, benefit in targets]

    def compute_ratio(token_id: int) -> float:
        benefit = sum(map(remaining_benefits.__getitem__, target_indices[token_id]))
        return benefit / aggregate_costs(costs[token_id])

    # Lazy greedy: a ratio never increases, so a stale heap entry is an upper bound, recomputed when popped.
    heap = [(-compute_ratio(token_id), token_id) for token_id in target_indices]
    heapq.heapify(heap)
    selected_ids = []
    while heap:
        negated_stale_ratio, token_id = heapq.heappop(heap)
        exceeds_budget = any(map(gt, costs[token_id], budgets, strict=True))
        if exceeds_budget or (ratio := compute_ratio(token_id)) <= min_benefit_ratio:
            continue
        if ratio < -negated_stale_ratio:
            heapq.heappush(heap, (-ratio, token_id))
            continue
        selected_ids.append(token_id)
        budgets = list(map(sub, budgets, costs[token_id], strict=True))
        for index in target_indices[token_id]:
            cover_counts[index] += 1
            remaining_benefits[index] = 0

    # Later selections can make an earlier one redundant. Drop redundant tokens, most expensive first.
    for token_id in sorted(selected_ids, key=lambda token_id: aggregate_costs(costs[token_id]), reverse=True):
        if all(cover_counts[index] > 1 for index in target_indices[token_id]):
            selected_ids.remove(token_id)
            for index in target_indices[token_id]:
                cover_counts[index] -= 1
    return selected_ids
