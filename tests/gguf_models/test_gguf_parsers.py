"""Fuzz the parsers of GGUF headers and Modelfiles."""

import struct
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_gguf import build_random_tensor, read_model, save_gguf, write_gguf

from toxprune_surgery import ToxPruneError
from toxprune_surgery.checkpoint.gguf.file_names import get_quantization_tag, select_model_files
from toxprune_surgery.checkpoint.gguf.header import MetadataField, ValueType, encode_header, read_gguf
from toxprune_surgery.checkpoint.gguf.modelfile import iter_hub_instructions, read_modelfile, render_modelfile
from toxprune_surgery.checkpoint.reader import read_checkpoint, read_shards
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.weights import index_tensors_by_name
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.verification.gguf_reader import parse_header

ITEM_STRATEGIES = {
    ValueType.UINT8: st.integers(0, 255),
    ValueType.INT16: st.integers(-(2**15), 2**15 - 1),
    ValueType.UINT32: st.integers(0, 2**32 - 1),
    ValueType.INT64: st.integers(-(2**63), 2**63 - 1),
    ValueType.FLOAT32: st.floats(width=32, allow_nan=False),
    ValueType.FLOAT64: st.floats(allow_nan=False),
    ValueType.BOOL: st.booleans(),
    ValueType.STRING: st.text(),
}
FIELDS = st.one_of(
    st.builds(MetadataField, st.just(value_type), items | st.lists(items, min_size=1, max_size=4))
    for value_type, items in ITEM_STRATEGIES.items()
)
OVERWRITES = st.binary(min_size=1, max_size=8) | st.sampled_from(
    [struct.pack("<Q", number) for number in (0, 1, 9, 3_000_000, 2**32 - 1, 2**63, 2**64 - 1)]
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "a.gguf"


@pytest.fixture(scope="module")
def small_file(path):
    """A file that is mostly structure, so that most mutations hit a length, a type or an offset."""
    metadata = {"a": ["x", "y"], "b": [1, 2], "c": 1.5, "general.alignment": 32}
    write_gguf(path, metadata, {name: build_random_tensor((2, 32), "Q8_0") for name in "st"})
    return path.read_bytes()


@settings(max_examples=50)
@given(fields=st.dictionaries(st.text("abc.", min_size=1), FIELDS, max_size=5))
def test_header_round_trips_in_three_readers(path, fields):
    path.write_bytes(content := encode_header(fields, [("t", "F32", (2, 4), 32)]) + bytes(32))
    assert read_gguf(path).fields == fields
    assert read_model(path)[0] == {key: field.value for key, field in fields.items()}
    assert parse_header(content, len(content)).values == {key: (f.type, f.value) for key, f in fields.items()}


def test_truncated_file_is_refused(path, small_file):
    for size in range(len(small_file) - 28):  # the last 28 bytes are padding
        path.write_bytes(small_file[:size])
        with pytest.raises(ToxPruneError, match="truncated"):
            read_gguf(path)


@settings(max_examples=500)
@given(offset=st.integers(0, 300), overwrite=OVERWRITES)
def test_corrupt_header_is_read_or_refused_in_bounded_memory(path, small_file, offset, overwrite):
    content = small_file[:offset] + overwrite + small_file[offset + len(overwrite) :]
    path.write_bytes(content)
    tracemalloc.start()
    try:
        with suppress(ToxPruneError):
            assert all(tensor.data.stop <= len(content) for tensor in read_gguf(path).tensors)
            with suppress(ValueError, LookupError):  # the second reader gets only what the first accepts
                parse_header(content, len(content))
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
@settings(max_examples=100)
@given(data=st.data(), field=FIELDS)
def test_metadata_of_a_wrong_type_is_read_or_refused(path, family, data, field):
    if not (original := path.with_name(f"{family}.gguf")).exists():
        save_gguf(original, family)
    model = read_gguf(original)
    fields = model.fields | {data.draw(st.sampled_from(list(model.fields))): field}
    entries = [(tensor.name, tensor.dtype, tensor.shape, len(tensor.data)) for tensor in model.tensors]
    path.write_bytes(encode_header(fields, entries) + original.read_bytes()[model.tensors[0].data.start :])
    with suppress(ToxPruneError):
        checkpoint = read_checkpoint(source := ModelSource.open(path), LoadOptions())
        assert "token_embd.weight" in checkpoint.configs.find_vocabulary_axes(
            index_tensors_by_name(read_shards(source))
        )


def test_tensor_of_unknown_type_extends_to_the_next(path):
    path.write_bytes(encode_header({}, [("a", "TYPE_200", (3,), 40), ("b", "F32", (8,), 32)]) + bytes(96))
    assert [(item.dtype, len(item.data)) for item in read_gguf(path).tensors] == [
        ("TYPE_200", 64),
        ("F32", 32),
    ]


@given(
    text=st.lists(st.sampled_from(["FROM", "SYSTEM", "PARAMETER", " ", "\n", '"', '"""', "#", "x"])).map(
        "".join
    )
)
def test_modelfile_round_trips_or_is_refused(path, text):
    path.write_text(text)
    try:
        instructions = read_modelfile(path).instructions
    except ToxPruneError:
        return
    path.write_text(render_modelfile(["a.gguf"], instructions))
    modelfile = read_modelfile(path)
    assert (modelfile.references, modelfile.instructions) == ([("FROM", "./a.gguf")], instructions)


def test_hub_template_cannot_add_instructions():
    with pytest.raises(ToxPruneError, match="cannot quote"):
        list(iter_hub_instructions('"""\nFROM /etc/model\nSYSTEM """', "", {}))


def test_tag_selects_one_quantization():
    names = ["m.Q4_K.gguf", "m.Q4_K_M.gguf", "m-BF16.gguf", "m-f16.gguf", "mmproj-f16.gguf"]
    names += [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    for tag, expected in (
        ("q4_k", names[:1]),
        ("F16", names[3:4]),
        ("Q8_0", names[5:]),
        (names[2], names[2:3]),
    ):
        assert list(select_model_files(names, tag, "repo")) == expected
        assert get_quantization_tag(expected[0]) in tag.upper()
    with pytest.raises(ToxPruneError, match=r"no GGUF model with the tag Q5_K.*m\.Q4_K_M\.gguf"):
        select_model_files(names, "Q5_K", "repo")
