"""Check the recorded audit, the model card and the source repo's gating before any upload."""

import re
from pathlib import Path

from huggingface_hub import HfApi, get_session
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from toxprune_surgery.checkpoint.audit_record import read_audit_record
from toxprune_surgery.checkpoint.hub_errors import wrap_hub_errors
from toxprune_surgery.hub.target import TargetRepo
from toxprune_surgery.utils.errors import CheckFailed, ToxPruneError

# Model card keys that define a gated repo's access request form.
_GATED_METADATA_PATTERN = re.compile(r"^extra_gated_\w+:", re.MULTILINE)


def require_passed_audit(model_directory: Path) -> None:
    """Raise if the output has a recorded audit that failed."""
    record = read_audit_record(model_directory)
    if record and record.ok is False:
        raise CheckFailed(
            f"The audit recorded in {model_directory} failed, so nothing was published. `toxprune inspect` "
            "shows it. Prune again, or run `toxprune audit --record` with limits that you accept."
        )


def validate_card(api: HfApi, card: str) -> None:
    """Validate the card's metadata on the Hub. huggingface_hub does so only after uploading the weights."""
    response = get_session().post(
        f"{api.endpoint}/api/validate-yaml",
        json={"content": card, "repoType": "model"},
        headers=build_hf_headers(token=api.token),
    )
    hf_raise_for_status(response)


def check_gating_preserved(api: HfApi, target: TargetRepo, source_id: str | None, card: str) -> None:
    """Raise if the source model is gated and `target` is public and not gated."""
    if target.private or target.gated:
        return
    is_gated = _is_gated(api, source_id) if source_id else None
    if is_gated is None:  # a local directory or a deleted repo: fall back to the card's metadata
        is_gated = _GATED_METADATA_PATTERN.search(card) is not None
    if is_gated:
        raise ToxPruneError(
            f"{source_id or 'The source'} is gated, and {target.repo_id} would be public and ungated. "
            "Push to a private repo, or create the repo and turn on access requests in its settings first."
        )


def _is_gated(api: HfApi, repo: str) -> bool | None:
    """Return whether `repo` is gated, or None if it is not found."""
    with wrap_hub_errors(repo):
        try:
            return bool(api.model_info(repo, expand=["gated"]).gated)
        except GatedRepoError:
            return True
        except RepositoryNotFoundError:
            return None
