"""Write the manifest and the model card, which describe the other files of an output."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from toxprune_surgery.checkpoint.auxiliary_files import MODEL_CARD_NAME, read_model_card
from toxprune_surgery.checkpoint.manifest import FileRecord, Manifest, read_origin
from toxprune_surgery.verification.options import VerificationLevel
from toxprune_surgery.writer.checkpoint_writer import CheckpointWriter, write_recorded_file
from toxprune_surgery.writer.model_card import render_card
from toxprune_surgery.writer.summary import is_convertible


def write_manifest(
    writer: CheckpointWriter,
    output_directory: Path,
    files: Mapping[str, FileRecord],
    level: VerificationLevel,
) -> None:
    """Write or replace the model card and the manifest, with `level` as the verification level passed."""
    manifest, card_path = _build_manifest(writer, files, level), output_directory / MODEL_CARD_NAME
    card = render_card(read_model_card(writer.plan.checkpoint.source), manifest, writer.plan.wordlist)
    card_path.unlink(missing_ok=True)
    manifest.files[MODEL_CARD_NAME] = write_recorded_file(card_path, card.encode())
    manifest.write(output_directory)


def _build_manifest(
    writer: CheckpointWriter, files: Mapping[str, FileRecord], level: VerificationLevel
) -> Manifest:
    plan, id_map = writer.plan, writer.id_map
    source, selection = plan.checkpoint.source, plan.selection
    options = plan.selection_options
    config_ids = {token_id for _, token_id in plan.checkpoint.configs.list_token_ids()}
    return Manifest(
        version=version("toxprune"),
        source_id=source.repo,
        source_revision=source.revision,
        options={
            "policy": str(options.policy),
            "max_damage": float(options.max_damage),
            "fraction": float(options.fraction),
            "seed": options.seed,
            "language": plan.language,
            "corpus": options.corpus is not None,
            "keep_ids": bool(id_map.keep_ids),
            "pad_to": id_map.pad_to_multiple_of,
            "mask_input": bool(writer.input_masks and writer.input_masks.has_new_mask),
            "replacement": writer.replacement,
            "case_sensitive": plan.wordlist.is_case_sensitive,
            "scripts": [entry.stem for entry in plan.wordlist.class_entries],
            "token_ids": options.token_ids is not None,
            "damage_languages": plan.damage_languages,
        },
        wordlist_sha256=plan.wordlist.compute_digest(),
        entries={
            "broken": len(selection.broken),
            "spellable": len(selection.spellable),
            "spellable_phrases": len(selection.spellable_phrases),
        },
        damage=round(selection.damage, 4),
        source_rows=id_map.source_row_count,
        removed_ids=list(id_map.removed_ids),
        spared_ids=[token.id for token in selection.spared],
        suppressed_ids=selection.suppressed_ids,
        verified=str(level),
        files=dict(files),
        rowless_ids=sorted(token_id for token_id in config_ids if token_id >= id_map.source_row_count),
        hardening=writer.weight_update.metrics if writer.weight_update else None,
        donor_id=writer.row_mapping.placeholder_source_id if id_map.placeholder_ids else None,
        origin=read_origin(source),
        input_masks=writer.input_masks.records if writer.input_masks else [],
        low_rank_tensors=sorted(writer.factors),
        gguf=writer.build_gguf_record(),
        convertible=is_convertible(plan),
        redacted_keys=writer.redacted_keys,
    )
