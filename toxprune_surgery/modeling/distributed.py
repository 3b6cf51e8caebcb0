"""Distribute jobs over the processes of `accelerate launch`. Only rank 0 needs the output directory."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


class ProcessGroup:
    """The processes of a distributed launch, or the current process alone."""

    def __init__(self, device: str) -> None:
        self.rank, self.world_size = 0, 1
        if os.environ.get("WORLD_SIZE", "1") != "1":
            from accelerate import PartialState

            from toxprune_surgery.modeling.loading import select_device

            # This also sets the process's default GPU. The long timeout covers waits for slow batches.
            state = PartialState(cpu=select_device(device).type == "cpu", timeout=timedelta(hours=6))
            atexit.register(state.destroy_process_group)
            self.rank, self.world_size = state.process_index, state.num_processes

    def all_gather(self, items: list[Any]) -> list[Any]:
        """Return the concatenation of every process's `items`, in rank order."""
        if self.world_size == 1:
            return items
        from accelerate.utils import gather_object

        return list(gather_object(items))

    def map_jobs[Job, Result](
        self, run_job: Callable[[Job], Result], jobs: Sequence[Job]
    ) -> Iterator[Result]:
        """Run each job on one process, and yield every result on all of them."""
        for start in range(0, len(jobs), self.world_size):
            local_jobs = jobs[start + self.rank : start + self.rank + 1]
            yield from self.all_gather([run_job(job) for job in local_jobs])

    def broadcast(self, value: Any) -> Any:
        """Return the `value` of rank 0."""
        return self.all_gather([value if self.rank == 0 else None])[0]

    def sum_in_place(self, tensors: Sequence[Any]) -> None:
        """Replace each tensor with its sum over all processes, in one collective operation."""
        if self.world_size == 1:
            return
        import torch
        from accelerate.utils import reduce

        total = reduce(torch.cat([tensor.flatten() for tensor in tensors]), "sum")
        for tensor, values in zip(tensors, total.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view_as(tensor))
