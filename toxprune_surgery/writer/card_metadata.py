"""Edit a model card's YAML front matter.

It edits YAML nodes, not values: loading and dumping would turn the language code `no` into `false`.
"""

import re
from collections.abc import Callable, Iterator

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from toxprune_surgery.checkpoint import privacy

# The Hub would attribute the source's evaluation results and successor to the pruned model.
_NON_INHERITED_KEYS = ("model-index", "new_version")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TAG = "toxprune"


def edit_metadata(
    text: str, source_id: str | None, is_private: Callable[[str], bool], is_gguf: bool
) -> str | None:
    """Return the pruned model's front matter, or None if `text` is not a YAML mapping."""
    try:
        root = yaml.compose(text, yaml.SafeLoader) or MappingNode("tag:yaml.org,2002:map", [])
    except yaml.YAMLError, RecursionError:
        return None
    if not isinstance(root, MappingNode) or not all(isinstance(key, ScalarNode) for key, _ in root.value):
        return None
    fields = {key.value: value for key, value in root.value if key.value not in _NON_INHERITED_KEYS}
    fields.setdefault("library_name", _make_string_node("gguf" if is_gguf else "transformers"))
    fields["tags"] = _make_sequence_node(
        [*(tag for tag in _get_items(fields.get("tags")) if tag.value != _TAG), _make_string_node(_TAG)]
    )
    if source_id:
        fields["base_model"] = _make_string_node(source_id)
        fields.pop("base_model_relation", None)

    def is_publishable(key: str, node: Node) -> bool:
        if key == "base_model" and not _HUB_ID.fullmatch(str(node.value)):
            return False  # a local path, which the Hub rejects
        return not any(map(is_private, [key, *_iter_scalars(node, set())]))

    # A value that cannot be published is dropped entirely, because the Hub rejects a redacted id.
    root.value = []
    for key, value in fields.items():
        # A license name is kept even if it contains a listed word.
        is_license = key.startswith("license") and not any(
            map(privacy.is_private, _iter_scalars(value, set()))
        )
        if is_license or is_publishable(key, value):
            root.value.append((_make_string_node(key), value))
        elif publishable_items := [item for item in _get_items(value) if is_publishable(key, item)]:
            root.value.append((_make_string_node(key), _make_sequence_node(publishable_items)))
    return str(yaml.serialize(root, Dumper=yaml.SafeDumper, allow_unicode=True, width=1_000_000))


def _make_string_node(value: str) -> ScalarNode:
    return ScalarNode("tag:yaml.org,2002:str", value)


def _make_sequence_node(items: list[Node]) -> SequenceNode:
    return SequenceNode("tag:yaml.org,2002:seq", items)


def _get_items(node: Node | None) -> list[Node]:
    if node is None or node.tag.endswith(":null"):
        return []
    return node.value if isinstance(node, SequenceNode) else [node]


def _iter_scalars(node: Node, visited: set[int]) -> Iterator[str]:
    """Yield each scalar under `node` once, even if aliases repeat it. `visited` holds node ids."""
    if id(node) in visited:
        return
    visited.add(id(node))
    if isinstance(node, ScalarNode):
        yield node.value
        return
    for item in node.value:
        for child in item if isinstance(node, MappingNode) else [item]:
            yield from _iter_scalars(child, visited)
