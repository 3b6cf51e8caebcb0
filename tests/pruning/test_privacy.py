"""Access tokens and local paths are removed from an output, and everything the model needs is kept."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny
from blake3 import blake3
from safetensors.torch import load_file, save_file

from toxprune_surgery import ToxPruneError, prune, verify
from toxprune_surgery.checkpoint.code_scan import find_private_lines
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.privacy import redact_prose, sanitize_settings
from toxprune_surgery.verification.format_2_redaction import sanitize_format_2_settings

ACCESS_TOKEN = "hf_" + "aB3" * 11
PRIVATE_PATHS = [
    "/fsx/jdoe/run7",
    "/opt/ml/jdoe",
    "~/models/jdoe",
    "~jdoe/models",
    "$HOME/jdoe/x",
    "/cluster2/jdoe/ckpt-5",
    "file:///srv/jdoe/model",
    "D:\\jdoe\\model",
]


@pytest.fixture
def source_copy(tmp_path, source):
    return shutil.copytree(source, tmp_path / "in")


def test_output_contains_no_private_data(tmp_path, source_copy, wordlist):
    nested_settings = {
        "_name_or_path": "jdoe/run",
        "stages": [{"data": PRIVATE_PATHS, "token": ACCESS_TOKEN, "steps": 7}],
    }
    nested_settings |= {
        "vocab_path": PRIVATE_PATHS[1],
        "output_dir": "runs/jdoe",
        "notes": PRIVATE_PATHS[2],
        "schema": {"at": PRIVATE_PATHS[0]},
    }
    loader_settings = {"token": "jdoe123", "use_auth_token": "jdoe456", "cache_dir": "jdoe-cache"}
    tiny.edit_json(
        source_copy / "config.json",
        training=nested_settings,
        command=f"python train.py --data={PRIVATE_PATHS[0]}",
    )
    for name in ("tokenizer_config.json", "generation_config.json"):
        tiny.edit_json(source_copy / name, **loader_settings)
    texts = {
        "quantize_config.json": json.dumps({"bits": 4, "model_name_or_path": PRIVATE_PATHS[0]}),
        "preprocessor_config.json": json.dumps({"tokenizer": loader_settings}),
        "special_tokens_map.json": json.dumps({"cache_dir": PRIVATE_PATHS[1]}),
        "README.md": f"---\nlicense_link: {PRIVATE_PATHS[0]}\nrun: {ACCESS_TOKEN}\n---\n"
        f"{' and '.join(PRIVATE_PATHS)}, `{ACCESS_TOKEN}`, "
        "https://jdoe:pw@example.org/x [samples](SAMPLES.md) ![](plot.svg) ![](logo.svg)",
        "SAMPLES.md": "jdoe's notes",
        "plot.svg": '<svg export-filename="/home/jdoe/plot.png"/>',
        "logo.svg": "<svg></svg>",
        "NOTICE": "Built in /home/jdoe/src by Acme.",
    }
    for name, text in texts.items():
        (source_copy / name).write_text(text)
    for path in source_copy.glob("*.safetensors"):
        tensors = {name: value.clone() for name, value in load_file(path).items()}
        save_file(tensors, path, {"format": "pt", "saved_from": PRIVATE_PATHS[0]})

    result = prune(source_copy, wordlist, output=tmp_path / "out", link=True)
    output_files = tiny.read_directory(result.output)
    assert [
        name
        for name, content in output_files.items()
        if b"jdoe" in content or ACCESS_TOKEN.encode() in content
    ] == []
    assert result.left_out == ["SAMPLES.md", "plot.svg"]
    assert json.loads(output_files["config.json"])["training"] == {
        "stages": [{"data": [], "steps": 7}],
        "schema": {},
    }
    assert json.loads(output_files["quantize_config.json"]) == {"bits": 4}
    expected_keys = {"config.json: vocab_path", "tokenizer_config.json: token", "NOTICE", "README.md"}
    assert expected_keys | {"safetensors metadata: saved_from"} <= set(result.redacted_keys)
    assert "Private metadata" in output_files["README.md"].decode()
    assert result.report.level == "model"


def test_prune_rejects_access_token_in_chat_template(tmp_path, source_copy, wordlist):
    (source_copy / "chat_template.jinja").write_text(f"Use the key {ACCESS_TOKEN}. {tiny.CHAT_TEMPLATE}")
    with pytest.raises(ToxPruneError, match="in its chat template"):
        prune(source_copy, wordlist, output=tmp_path / "out")


def test_prune_rejects_access_token_in_vocabulary(tmp_path, wordlist):
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens([ACCESS_TOKEN])
    with pytest.raises(ToxPruneError, match="in its added tokens"):
        prune(tiny.save_checkpoint(tmp_path / "in", tokenizer), wordlist, output=tmp_path / "out")


def test_sanitize_settings_keeps_public_lookalikes():
    settings = {
        "id2label": {"0": "/m/09x0r"},
        "label2id": {"/m/09x0r": 0, "token": 1, "password": 2},
        "chat_template": "Save files in /mnt/data/out.",
        "added_tokens_decoder": {"5": {"content": "/no/think"}},
        "default_system_prompt": "Work in /home/agent/repo.",
        "eos_token": "</s>",
        "scan_dir": "bidirectional",
        "stop_strings": ["/end/turn", "/end/of/turn"],
        "turn_marker": "/end/turn",
        "templates": [{"name": "default", "text": "Files are in /mnt/data/in."}],
        "use_secret": True,
        "markers": [{"token": "<image>"}],
        "audio_tokenizer_name_or_path": "org/codec",
        "auto_map": {"AutoModel": "org/repo--modeling.Model"},
        "ignore": ["re:.*mlp/gate$", "lm_head"],
    }
    assert sanitize_settings(settings) == settings


@pytest.mark.parametrize(
    "text",
    [
        "https://example.org/home/page and http://localhost:8000/v1/models",
        "POST /v1/chat/completions, /path/to/model, ./out/model and org/data/set",
        "<b>yes</b>/<i>no</i>, and/or, 12/05/2024, 3 /4/5, ~5/10, tokens/s/GPU, hf_hub_download",
        "#!/usr/bin/env python",
        r'prompt = "Q:\n{question}\nA:\nyes\tno"',
        '[data](/datasets/allenai/c4), <a href="/spaces/org/demo">, q /root_dim/2',
        "docker run -v ~/.cache/huggingface:/root/.cache/huggingface -v /home/user/models:/models",
        "sk-learn-compatible-estimators-are-used",
    ],
)
def test_redact_prose_keeps_public_lookalikes(text):
    assert redact_prose(text) == text


def test_redact_prose_handles_very_long_word():
    text = " /" + "a" * 1_000_000  # a backtracking pattern would take hours
    assert redact_prose(text) == text


FUNCTIONAL_CODE = """
state = load("/optimizer/state"); x = q /root_dim/2; open(base + "/data/vocab.json")
f"{root}/home/x"; "~/.cache/kernels"; "/opt/rocm/bin"; "/tmp/build/x"
eos_token = "<|reserved_special_token_200|>"; tokenizer_name = "org/Model-2.5-7B-Instruct"
tokenizer_sha256 = "9f86d081884c7d659a2feaa0c55ad015"
"""


def add_code(model_directory, code):
    tiny.edit_json(model_directory / "config.json", auto_map={"AutoModel": "modeling.Model"})
    (model_directory / "modeling.py").write_text(code)


def rewrite_output_file(output, name, text, **manifest_changes):
    """Replace a file and its hash, so that only a comparison with the source can see the change."""
    (output / name).write_text(text)
    manifest = Manifest.read(output)
    record = replace(manifest.files[name], size=len(text.encode()), blake3=blake3(text.encode()).hexdigest())
    replace(manifest, files=manifest.files | {name: record}, **manifest_changes).write(output)


@pytest.mark.parametrize(
    "line",
    [
        f'client = Client("sk-{"0a1b" * 8}")',
        f'load(token="{ACCESS_TOKEN}")',
        f'notify("xoxb-{"1234567890-" * 2}{"abcd" * 6}")',
        f'WANDB_API_KEY = "{"c0ffee12" * 5}"',
        'load("/data/jdoe/run3")',
        "# trained in /home/jdoe",
        r'load("C:\\Users\\jdoe")',
    ],
)
def test_find_private_lines_detects_secret_or_personal_path(line):
    assert list(find_private_lines(FUNCTIONAL_CODE + line)) == [6]


def test_prune_rejects_private_code_or_copies_it_unchanged(tmp_path, source_copy, wordlist):
    code = FUNCTIONAL_CODE + 'load("/data/jdoe/run3", config.tower_path)'
    add_code(source_copy, code)
    tiny.edit_json(source_copy / "config.json", tower_path="/home/jdoe/tower")
    with pytest.raises(
        ToxPruneError, match=r"modeling\.py line 6, the setting tower_path.*--allow-private-code"
    ):
        prune(source_copy, wordlist, output=tmp_path / "out")
    with pytest.raises(ToxPruneError, match="--allow-private-code"):
        prune(source_copy, wordlist, dry_run=True)
    output = prune(
        source_copy, wordlist, output=tmp_path / "out", allow_private_code=True, verify="files"
    ).output
    assert (output / "modeling.py").read_text() == code
    assert json.loads((output / "config.json").read_text())["tower_path"] == "/home/jdoe/tower"


def test_prune_keeps_dict_chat_template_that_names_a_path(tmp_path, source_copy, wordlist):
    (source_copy / "chat_template.jinja").unlink(missing_ok=True)
    templates = {"default": f"Files are in /mnt/data/in. {tiny.CHAT_TEMPLATE}"}
    tiny.edit_json(source_copy / "tokenizer_config.json", chat_template=templates)
    output = prune(source_copy, wordlist, output=tmp_path / "out").output
    assert json.loads((output / "tokenizer_config.json").read_text())["chat_template"] == templates


def test_verify_detects_edited_code_and_lost_settings(tmp_path, source_copy, wordlist):
    add_code(source_copy, FUNCTIONAL_CODE)
    for name in ("config.json", "tokenizer_config.json"):
        tiny.edit_json(source_copy / name, scan_dir="bidirectional", weights_path="/home/jdoe/w")
    output = prune(source_copy, wordlist, output=tmp_path / "out", verify="files").output
    rewrite_output_file(output, "modeling.py", FUNCTIONAL_CODE.replace("/optimizer/state", "x"))
    for name in ("config.json", "tokenizer_config.json"):
        settings = json.loads((output / name).read_text())
        del settings["scan_dir"]
        # Declaring the loss of a public setting does not excuse it, and a private one must be declared.
        rewrite_output_file(output, name, json.dumps(settings), redacted_keys=["config.json: scan_dir"])
    differences = verify(output, source=source_copy, level="files").differences
    assert sorted(difference.partition(" is ")[0] for difference in differences) == [
        "modeling.py",
        "scan_dir in config.json",
        "scan_dir in tokenizer_config.json",
        "weights_path in config.json",
        "weights_path in tokenizer_config.json",
    ]


def test_verify_accepts_format_2_redactions(tmp_path, source_copy, wordlist):
    add_code(source_copy, FUNCTIONAL_CODE)
    tiny.edit_json(source_copy / "config.json", scan_dir="bidirectional", stop_strings=["/end/turn"])
    output = prune(source_copy, wordlist, output=tmp_path / "out", verify="none").output
    config = sanitize_format_2_settings(json.loads((output / "config.json").read_text()))
    assert "scan_dir" not in config and config["stop_strings"] == []
    rewrite_output_file(output, "modeling.py", FUNCTIONAL_CODE.replace("/optimizer/state", "███"))
    rewrite_output_file(output, "config.json", json.dumps(config), format=2)
    assert verify(output, source=source_copy, level="files").differences == []
