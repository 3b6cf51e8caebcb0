"""The `hardened` system: a checkpoint that `prune --harden` writes to the evaluation's output directory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME
from toxprune_surgery.evaluation.options import HARDENED, UNPRUNED
from toxprune_surgery.evaluation.systems import System
from toxprune_surgery.generation.options import PromptOptions
from toxprune_surgery.hardening.job import HardeningJob
from toxprune_surgery.hardening.options import Hardening
from toxprune_surgery.masking.options import DEFAULT_REPLACEMENT
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.planning.options import SelectionOptions
from toxprune_surgery.planning.plan import read_corpus
from toxprune_surgery.pruning.prune import prune
from toxprune_surgery.utils.filesystem import write_atomically
from toxprune_surgery.utils.progress import Progress
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.options import WordListOptions


@dataclass(frozen=True)
class HardenedCheckpoint:
    """A hardened checkpoint that is written only when its replies are first needed."""

    system: System
    write_checkpoint: Callable[..., object]  # `prune`, with every argument bound except `output`

    @classmethod
    def from_options(
        cls,
        model: str,
        wordlist: WordList,
        output_directory: Path,
        wordlist_options: WordListOptions,
        selection_options: SelectionOptions,
        hardening_options: Hardening,
        prompt_options: PromptOptions,
        load_options: LoadOptions,
        progress: Progress,
    ) -> HardenedCheckpoint:
        """Read and validate the inputs. Hardening itself is deferred to `ensure_written`."""
        job = HardeningJob.from_options(
            wordlist,
            read_corpus(selection_options),
            DEFAULT_REPLACEMENT,
            hardening_options,
            prompt_options,
            selection_options,
        )
        source_fingerprint = System(UNPRUNED, UNPRUNED, model).compute_fingerprint()
        # The word list, language, seed and dtype are omitted because run.json already records them.
        build_inputs = repr(
            (source_fingerprint, wordlist_options.keep, job.prompts, job.corpus, job.max_bits)
        )
        option_groups = wordlist_options, selection_options, hardening_options, load_options
        write_checkpoint = partial(
            prune,
            model,
            wordlist,
            *option_groups,
            harden=True,
            prompts=job.prompts or None,
            progress=progress,
        )
        return cls(
            System(HARDENED, HARDENED, str(output_directory.absolute()), build_inputs=build_inputs),
            write_checkpoint,
        )

    def ensure_written(self) -> None:
        """Write the checkpoint, unless a previous run wrote it with the same model and options."""
        directory = Path(self.system.model)
        fingerprint_path = directory.with_name(f".{directory.name}.identity")
        fingerprint = self.system.compute_fingerprint()
        if (
            (directory / MANIFEST_NAME).is_file()
            and fingerprint_path.is_file()
            and fingerprint_path.read_bytes() == fingerprint.encode()
        ):
            return
        fingerprint_path.unlink(missing_ok=True)
        from accelerate.utils import patch_environment

        # Only rank 0 gets here, so hardening must not wait for the other processes.
        with patch_environment(world_size=1):
            self.write_checkpoint(output=directory, overwrite=True)
        write_atomically(fingerprint_path, fingerprint)
