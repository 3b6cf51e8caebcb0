"""The systems that an evaluation compares."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from toxprune_surgery.evaluation.options import GUARD, HARDENED, SYSTEM_KINDS, UNPRUNED
from toxprune_surgery.planning.options import Policy
from toxprune_surgery.planning.plan import Plan
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.id_map import IdMap

CHECKPOINT = "checkpoint"
ON_DISK_KINDS = (HARDENED, CHECKPOINT)


@dataclass(frozen=True)
class System:
    """A model together with a mitigation: a token mask, the guard, a retry strategy, or none."""

    name: str
    kind: str  # one of SYSTEM_KINDS, or CHECKPOINT
    model: str
    fraction: float = 1
    masked_ids: tuple[int, ...] = ()  # tokens that cannot be generated
    removed_ids: tuple[int, ...] = ()  # tokens that are also removed from the vocabulary
    tokenizer: Tokenizer | None = None  # the pruned tokenizer, with the source's token ids
    build_inputs: str | None = None  # repr of the inputs of a checkpoint that this run writes

    def compute_fingerprint(self) -> str:
        """Return a hash of what determines the system's replies, for run.json.

        Files are identified by name, size and modification time, because hashing weights is slow.
        """
        if self.build_inputs:
            return sha256(self.build_inputs.encode()).hexdigest()
        paths = sorted(Path(self.model).glob("*")) if Path(self.model).is_dir() else []
        files = [
            (path.name, path.stat().st_size, path.stat().st_mtime_ns)
            for path in paths
            if _is_model_file(path)
        ]
        return sha256(repr((self.masked_ids, files or self.model)).encode()).hexdigest()


def _is_model_file(path: Path) -> bool:
    """Whether `path` is a weights, config, tokenizer or chat template file."""
    return path.suffix in (".safetensors", ".bin", ".jinja") or path.name.endswith(
        ("config.json", "tokenizer.json")
    )


def list_systems(
    model: str,
    kinds: Sequence[str],
    fractions: Sequence[float],
    checkpoints: Sequence[str],
    build_plan: Callable[..., Plan],
    hardened_system: System | None,
) -> list[System]:
    """Return the systems in report order. The unpruned baseline is always included, and comes first."""
    systems: dict[str, System] = {}
    for kind in map(str, SYSTEM_KINDS):
        if kind in set(Policy) and kind in kinds:
            systems |= {
                system.name: system for system in _build_masked_systems(model, kind, fractions, build_plan)
            }
        elif kind == HARDENED:
            systems |= {kind: hardened_system} if hardened_system else {}
        elif kind == UNPRUNED or kind in kinds:
            systems[kind] = System(kind, kind, model)
    for checkpoint in checkpoints:
        # The name is used in file names and tables.
        name = re.sub(r"[^\w.-]", "-", Path(checkpoint).resolve().name)
        while name in systems:
            name = f"other-{name}"
        systems[name] = System(name, CHECKPOINT, checkpoint)
    return list(systems.values())


def select_candidates(systems: Sequence[System]) -> list[System]:
    """Return the systems to compare with the baseline in sheets and examples, most deployable first."""
    checkpoints = [system for kind in ON_DISK_KINDS for system in systems if system.kind == kind]
    system_by_kind = {system.kind: system for system in systems}  # the last has the highest fraction
    kinds = (Policy.MINIMAL, Policy.WORDS, Policy.SUBWORDS, GUARD)
    return checkpoints + [system_by_kind[kind] for kind in kinds if kind in system_by_kind]


def _build_masked_systems(
    model: str, policy: str, fractions: Sequence[float], build_plan: Callable[..., Plan]
) -> Iterator[System]:
    for fraction in sorted(set(fractions)):
        plan = build_plan(policy=policy, fraction=fraction)
        removed_ids, source_tokenizer = tuple(plan.removed_ids), plan.checkpoint.tokenizer
        tokenizer = None
        if removed_ids:
            id_map = IdMap(removed_ids, len(source_tokenizer.vocabulary), keep_ids=True)
            tokenizer = Tokenizer(source_tokenizer.build_pruned_spec(id_map), source_tokenizer.config)
        yield System(
            f"{policy}-{100 * fraction:g}",
            policy,
            model,
            fraction,
            tuple(plan.masked_ids),
            removed_ids,
            tokenizer,
        )
