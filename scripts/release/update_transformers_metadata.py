"""Record the metadata of the installed transformers' classes. Run it after raising the pinned version."""

import json
import os

# A few default configs would look a backbone up on the Hub.
os.environ["HF_HUB_OFFLINE"] = "1"

import transformers

from toxprune_surgery.checkpoint.transformers_introspection import collect_metadata
from toxprune_surgery.checkpoint.transformers_metadata import METADATA_PATH


def format_one_item_per_line(value: object) -> str:
    if not isinstance(value, dict):
        return json.dumps(value)
    lines = (f"  {json.dumps(key)}: {json.dumps(item, sort_keys=True)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + "\n}"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    sections = (
        f"{json.dumps(key)}: {format_one_item_per_line(value)}" for key, value in collect_metadata().items()
    )
    METADATA_PATH.write_text("{\n" + ",\n".join(sections) + "\n}\n", "utf-8")
