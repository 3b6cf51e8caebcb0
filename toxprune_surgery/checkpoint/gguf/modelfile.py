"""Read and write Ollama's Modelfile, which has the template and parameters that Ollama keeps separately."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toxprune_surgery.checkpoint.gguf.file_names import get_model_stem
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.text import read_text

MODELFILE_NAME = "Modelfile"
HUB_SETTINGS_NAMES = ("template", "system", "params")  # the files that Ollama reads from a Hub repo
MAX_MODELFILE_BYTES = 1_000_000
# A quoted value ends at the first closing quote that ends a line.
_INSTRUCTION_PATTERN = re.compile(
    r'''\s*+(?:\#[^\n]*
    | (?P<keyword>(?:parameter|message)[ \t]+\w+|\w+) [ \t]++
      (?P<value>""".*?"""(?=[ \t]*$) | "(?!"").*?"(?=[ \t]*$) | [^"\n][^\n]*))''',
    re.VERBOSE | re.DOTALL | re.MULTILINE | re.IGNORECASE,
)
_FILE_KEYWORDS = ("FROM", "ADAPTER", "DRAFT")  # the instructions whose value is a path
_EXPORT_HINT = "Export it with `ollama show MODEL --modelfile > Modelfile`."


@dataclass(frozen=True)
class Modelfile:
    """The model reference of a Modelfile, and its other instructions, without comments."""

    path: Path
    references: list[tuple[str, str]]  # (keyword, value) of each instruction that names a file
    instructions: list[str]

    def find_model_path(self) -> Path:
        """Return the file that the first FROM names. For a wildcard, that is the first match."""
        reference = next((value for keyword, value in self.references if keyword == "FROM"), "")
        path = self.path.parent / os.path.expanduser(reference)  # noqa: PTH111 (it never raises)
        if "*" in path.name:
            path = min(path.parent.glob(path.name), default=path)
        if not os.path.isfile(path):  # noqa: PTH113 (it never raises)
            raise ToxPruneError(f"FROM in {self.path} does not name a local file. {_EXPORT_HINT}")
        return path

    def get_portable_instructions(self) -> list[str]:
        """Return `instructions`. Raise if the model needs a second file, which the output would lack."""
        if len(self.references) > 1:
            keyword = next((keyword for keyword, _ in self.references if keyword != "FROM"), "a second FROM")
            raise ToxPruneError(
                f"{self.path} names another file with {keyword}. Remove that line, prune with --keep-ids, "
                "and add the line to a copy of the output's Modelfile."
            )
        return self.instructions


def read_modelfile(path: Path) -> Modelfile:
    if path.stat().st_size > MAX_MODELFILE_BYTES:
        raise ToxPruneError(f"{path} is over the limit of {MAX_MODELFILE_BYTES:,} bytes. {_EXPORT_HINT}")
    text, position = read_text(path).replace("\r\n", "\n").rstrip(), 0
    modelfile = Modelfile(path, [], [])
    while position < len(text):
        match = _INSTRUCTION_PATTERN.match(text, position)
        if match is None:
            line_number = text.count("\n", 0, len(text) - len(text[position:].lstrip())) + 1
            raise ToxPruneError(f"Line {line_number} of {path} is not a valid instruction. {_EXPORT_HINT}")
        if (keyword := (match["keyword"] or "").upper()) in _FILE_KEYWORDS:
            modelfile.references.append((keyword, match["value"].strip().strip('"')))
        elif keyword:
            modelfile.instructions.append(match[0].strip())
        position = match.end()
    return modelfile


def iter_hub_instructions(template: str, system: str, parameters: dict[str, Any]) -> Iterator[str]:
    """Convert the files `template`, `system` and `params`, which Ollama reads from a Hub repo."""
    values = [(keyword, text) for keyword, text in (("TEMPLATE", template), ("SYSTEM", system)) if text]
    for name, value in parameters.items():
        values += [(f"PARAMETER {name}", item) for item in (value if isinstance(value, list) else [value])]
    for keyword, value in values:
        instruction = f'{keyword} """{value}"""' if isinstance(value, str) else f"{keyword} {value}"
        match = _INSTRUCTION_PATTERN.match(instruction)
        if match is None or match["keyword"] != keyword or match.end() < len(instruction):
            raise ToxPruneError(
                f"A Modelfile cannot quote the source's {keyword!r:.80}. Prune the GGUF file alone."
            )
        yield instruction


def render_modelfile(part_names: Sequence[str], instructions: Sequence[str]) -> str:
    reference = part_names[0] if len(part_names) == 1 else f"{get_model_stem(part_names[0])}-*.gguf"
    return "".join(f"{line}\n" for line in (f"FROM ./{reference}", *instructions))
