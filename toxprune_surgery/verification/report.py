"""The result of a verification."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from toxprune_surgery.utils.errors import CheckFailed
from toxprune_surgery.utils.text import format_truncated_list
from toxprune_surgery.verification.options import VerificationLevel

# Formats the ids or names in a message.
format_items = partial(format_truncated_list, limit=5)


@dataclass
class VerificationReport:
    """The checks that passed and the differences found. `ok` is true if there are no differences."""

    level: VerificationLevel  # the deepest level that could be run
    passed: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # skipped checks and warnings

    @property
    def ok(self) -> bool:
        return not self.differences

    def record_check(self, check_name: str, differences: list[str]) -> None:
        """Record `differences`, or list `check_name` as passed if there are none."""
        self.differences += differences
        self.passed += [] if differences else [check_name]

    def prepend_check(self, check_name: str, differences: list[str]) -> None:
        """Like `record_check`, but list the result first: for a late check that explains other failures."""
        self.differences[:0] = differences
        self.passed[:0] = [] if differences else [check_name]

    def merge_report(self, other: VerificationReport) -> None:
        self.level = other.level
        self.passed += other.passed
        self.differences += other.differences
        self.notes += other.notes

    def require(self, consequence: str = "") -> None:
        """Raise `CheckFailed` if there are differences, with `consequence` in its message."""
        if self.differences:
            bullet_list = "".join(f"\n  - {difference}" for difference in self.differences)
            raise CheckFailed(f"Verification failed.{consequence and ' '}{consequence}{bullet_list}")

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **vars(self), "level": str(self.level)}
