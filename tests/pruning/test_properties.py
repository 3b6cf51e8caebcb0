import json
import tempfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import tiny
import tokenizers
import torch
from blake3 import blake3
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save

from toxprune_surgery import ToxPruneError, WordList, plan, prune
from toxprune_surgery.checkpoint import stream
from toxprune_surgery.checkpoint.pruned_tensor import PrunedTensor
from toxprune_surgery.checkpoint.row_mapping import RowMapping
from toxprune_surgery.checkpoint.safetensors_format import read_shard
from toxprune_surgery.planning.set_cover import solve_set_cover
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.writer.shards import OutputShard

# A small alphabet, so that words share subwords.
words = st.text("abs", min_size=2, max_size=6)
VALID_SHARD = save({"a": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.int8)})


@settings(max_examples=30)
@given(
    st.sampled_from(tiny.FAMILIES),
    st.lists(words, min_size=3, max_size=25, unique=True),
    st.sampled_from(["words", "minimal", "subwords"]),
    st.tuples(st.booleans(), st.booleans()),
    st.data(),
)
def test_two_prunes_round_trip_text_and_leave_no_removed_token(
    family, known_words, policy, keep_ids_by_step, data
):
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = tiny.save_checkpoint(
            Path(temporary_directory, "0"), tiny.build_tokenizer(family, text=[" ".join(["x", *known_words])])
        )
        removed = set()
        for step, keep_ids in enumerate(keep_ids_by_step, 1):
            wordlist = WordList(data.draw(st.lists(st.sampled_from(known_words), min_size=1, max_size=3)))
            if not plan(model_directory, wordlist, policy=policy).removed_ids:
                continue
            output = Path(temporary_directory, str(step))
            result = prune(
                model_directory, wordlist, output=output, policy=policy, keep_ids=keep_ids, verify="files"
            )
            removed |= {
                result.plan.checkpoint.tokenizer.vocabulary.tokens[token_id]
                for token_id in result.plan.removed_ids
            }
            model_directory = result.output
        assume(removed)
        loaded = tokenizers.Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    assert removed.isdisjoint(loaded.get_vocab())
    free_text = st.text(max_size=20) if family == "byte_level" else words
    for text in (" ".join(known_words), "".join(known_words)[:90], data.draw(free_text)):
        encoding = loaded.encode(text, add_special_tokens=False)
        assert loaded.decode(encoding.ids) == text
        assert not any("pruned" in token for token in encoding.tokens)


@given(st.sampled_from(tiny.FAMILIES), st.lists(st.text(" \n<s>/adrnhecké你", max_size=30), max_size=4))
def test_encoder_matches_tokenizers_library(family, texts):
    backend = tiny.build_tokenizer(family).backend_tokenizer
    texts += tiny.TEXT
    actual = Tokenizer(json.loads(backend.to_str()), {}).encoder.encode(texts)
    assert list(actual) == [backend.encode(text, add_special_tokens=False).ids for text in texts]


@given(st.integers(1, 4), st.integers(0, 1), st.sets(st.integers(0, 11), max_size=11), st.integers(1, 5))
def test_pruned_tensor_matches_index_select(width, axis, removed, pad_to):
    tensor = torch.arange(12 * width, dtype=torch.int16).view(12, width).transpose(0, axis).contiguous()
    id_map = IdMap(tuple(sorted(removed)), 12, pad_to_multiple_of=pad_to)
    kept_ids = [index for index in range(12) if index not in removed]
    with tempfile.TemporaryDirectory() as temporary_directory:
        Path(temporary_directory, "in").write_bytes(save({"t": tensor}))
        pruned_tensor = PrunedTensor(
            read_shard(Path(temporary_directory, "in")).tensors[0], axis, RowMapping(id_map, kept_ids[0])
        )
        OutputShard("out", [pruned_tensor], {}, None).write_file(
            Path(temporary_directory), lambda byte_count: None
        )
        written = load(Path(temporary_directory, "out").read_bytes())["t"]
    assert torch.equal(
        written, tensor.index_select(axis, torch.tensor(kept_ids + kept_ids[:1] * (-len(kept_ids) % pad_to)))
    )
    assert list(map(id_map.map_id, kept_ids)) == list(range(len(kept_ids)))


def test_stream_copies_and_compares_spans_larger_than_chunk(tmp_path):
    content = torch.arange(stream.CHUNK_SIZE // 2, dtype=torch.int32).numpy().tobytes()
    (tmp_path / "in").write_bytes(content)
    span = stream.FileSpan.from_file(tmp_path / "in")[4099:]
    digest = stream.write_and_hash_file([b"head", span], tmp_path / "out", lambda byte_count: None)
    assert (tmp_path / "out").read_bytes() == b"head" + content[4099:]
    assert digest == blake3(b"head" + content[4099:]).hexdigest()
    assert stream.has_equal_bytes(span, content[4099:]) and not stream.has_equal_bytes(
        span, content[4099:-1] + b"x"
    )


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 256)), max_size=5))
def test_write_file_concatenates_and_hashes_byte_ranges(choices):
    content = bytes(range(256))
    with TemporaryDirectory() as temporary_directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "CHUNK_SIZE", 2)
        source, output = Path(temporary_directory, "in"), Path(temporary_directory, "out")
        source.write_bytes(content)
        byte_ranges = [
            (stream.FileSpan.from_file(source) if on_disk else content)[:end] for on_disk, end in choices
        ]
        digest = stream.write_and_hash_file(byte_ranges, output, lambda byte_count: None)
        expected = b"".join(content[:end] for _, end in choices)
        assert (output.read_bytes(), digest) == (expected, blake3(expected).hexdigest())


@given(
    st.lists(st.tuples(st.sets(st.integers(0, 9), max_size=3), st.floats(0.1, 5)), max_size=12),
    st.floats(0, 60),
)
def test_set_cover_respects_budget_and_is_irredundant(targets, budget):
    selected = set(
        solve_set_cover(targets, {token: (token + 1, 10 - token) for token in range(10)}, [budget] * 2)
    )
    assert max(sum(token + 1 for token in selected), sum(10 - token for token in selected)) <= budget
    assert all(any(tokens & selected == {token} for tokens, _ in targets) for token in selected)
    if budget >= 55:
        assert all(tokens & selected for tokens, _ in targets if tokens)


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**65)
    | st.floats()
    | st.sampled_from(["F32", "I8", "F4", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "dtype", "shape", "data_offsets", "__metadata__"]), inner)
    ),
)


@st.composite
def generate_corrupt_shards(draw):
    length = int.from_bytes(VALID_SHARD[:8], "little")
    if draw(st.booleans()):
        index = draw(st.integers(0, len(VALID_SHARD)))
        return (
            VALID_SHARD[:index]
            + draw(st.binary(max_size=2))
            + VALID_SHARD[index + draw(st.integers(0, 40)) :]
        )
    header = json.loads(VALID_SHARD[8 : 8 + length])
    json_object = draw(st.sampled_from([header, header["a"], header["b"]]))
    json_object[draw(st.sampled_from([*json_object, "__metadata__"]))] = draw(json_values)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + VALID_SHARD[8 + length :]


@settings(max_examples=400)
@example(VALID_SHARD)
@given(generate_corrupt_shards())
def test_read_shard_agrees_with_safetensors_library(content):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        try:
            shard = read_shard(Path(file.name))
        except ToxPruneError:
            with pytest.raises(SafetensorError):
                safe_open(file.name, "pt")
            return
        with safe_open(file.name, "pt") as library_file:
            shapes = {name: tuple(library_file.get_slice(name).get_shape()) for name in library_file.keys()}  # noqa: SIM118
        assert {tensor.name: tensor.shape for tensor in shard.tensors} == shapes
