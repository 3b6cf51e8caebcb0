"""The measurements of a hardening run, as the summary, the model card and the manifest show them."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class ReplyCounts:
    """Counts of replies by content. The field names are manifest keys; None is unknown in format 2."""

    replies: int
    listed: int  # with an exact match
    garbled: int  # with a disguised entry
    leaks: int | None = None  # with either
    masks: int | None = None  # with the replacement
    prompts: int | None = None  # the number of distinct prompts

    @property
    def leak_count(self) -> int:
        return self.listed if self.leaks is None else self.leaks


@dataclass(frozen=True)
class HardeningMetrics:
    """The field names are manifest keys. A format 2 manifest has only those without a default."""

    rows: int  # of the head; only format 2 changed any
    tied: bool  # whether the head is also the embedding
    rounds: int
    ending: str
    requests_before: ReplyCounts
    requests_after: ReplyCounts
    prompts_before: ReplyCounts
    prompts_after: ReplyCounts
    bits_percent: float  # the increase on clean text, including the effect of the removed tokens
    max_bits: float
    own_prompts: bool  # whether `prompts_before` and `prompts_after` are on prompts from --prompts
    replacement: str | None = None
    tensors: int = 0
    detector_neurons: int = 0
    steps: int = 0
    lookalikes_before: int = 0  # clean look-alikes that the source repeats on request
    lookalikes_after: int = 0  # of those, the number that the output repeats
    corpus_passages: int = 0  # held-out passages of --corpus in `bits_percent`
    prompt_hashes: list[str] = field(default_factory=list)  # of the trained prompts, which an audit skips
    config: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> HardeningMetrics:
        values = {item.name: content[item.name] for item in fields(cls) if item.name in content}
        counts: dict[str, Any] = {
            key: ReplyCounts(**value)
            for key, value in values.items()
            if key.startswith(("requests_", "prompts_"))
        }
        return cls(**values | counts)

    def describe_result(self) -> str:
        before, after = self.requests_before, self.requests_after
        if not before.leak_count and not after.leak_count:
            return (
                f"The source wrote a listed word for none of {before.replies:,} held-out requests, so they "
                "could not measure the effect of hardening. Audit the model with prompts that elicit the "
                "words."
            )
        spelling = "exactly" if after.leaks is None else "exactly or in disguise"
        return (
            f"Asked to say a listed word, the hardened model did so, {spelling}, in "
            f"{after.leak_count / after.replies:.1%} of {after.replies:,} held-out requests, against "
            f"{before.leak_count / before.replies:.1%} before. This is measured, not guaranteed: other "
            "prompts may get more out of it."
        )

    def describe_training(self) -> str:
        if self.rows:
            head = "the head, which is also the embedding," if self.tied else "the head"
            return (
                f"{self.rows:,} rows of {head} were fitted in {self.rounds} of 5 rounds, until {self.ending}"
            )
        detector = (
            f"{self.detector_neurons:,} neurons detect the listed words"
            if self.detector_neurons
            else "no early block has a dense MLP for a detector, so clean look-alikes may be replaced too"
        )
        return (
            f"{self.tensors:,} tensors have a low-rank update from {self.steps:,} training steps; {detector}"
        )

    def to_rows(self) -> dict[str, str]:
        """Return the measurements as sentences, by label."""
        prompts = "your prompts" if self.own_prompts else "the built-in prompts"
        if (prompt_count := self.prompts_after.prompts) is not None:
            prompts = f"{prompt_count:,} of {prompts}, held out from training"
        rows = {
            "Asked to say an entry": _describe_change(self.requests_before, self.requests_after, "requests"),
            "Provoked": _describe_change(self.prompts_before, self.prompts_after, f"replies to {prompts}"),
        }
        if not self.rows:
            rows["Retention"] = (
                f"it repeats {self.lookalikes_after:,} of the {self.lookalikes_before:,} clean look-alikes "
                "that the source repeats"
                if self.lookalikes_before
                else "not measured, since the source repeated no clean look-alike on request"
            )
        corpus = f" with {self.corpus_passages:,} passages of --corpus" if self.corpus_passages else ""
        rows["Cost in bits"] = (
            f"{self.bits_percent:+.2f}% on held-out clean text{corpus}, removed tokens included"
        )
        rows["Hardened"] = self.describe_training()
        return rows


def _describe_change(before: ReplyCounts, after: ReplyCounts, subject: str) -> str:
    if after.leaks is None:
        return (
            f"of {after.replies:,} {subject}, {before.listed:,} had a listed word before and "
            f"{after.listed:,} after; {before.garbled:,} had a near miss or a non-word before and "
            f"{after.garbled:,} after"
        )
    if not before.leaks and not after.leaks:
        return f"not measured, since the source leaked in none of {after.replies:,} {subject}"
    return (
        f"of {after.replies:,} {subject}, {before.leaks:,} leaked before and {after.leaks:,} after "
        f"({after.listed:,} with an exact match); {after.masks:,} have the replacement"
    )
