"""Prune a GGUF model from a fake Hub, and push the output to it."""

import pytest
import tiny
from fake_hub import serve_fake_hub
from tiny_gguf import save_gguf

from toxprune_surgery import ToxPruneError, WordList, prune, push, verify

SOURCE, REPO, WORDS = "acme/tiny-GGUF", "me/clean", WordList(tiny.WORDS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        f"tiny-{tag}.gguf": save_gguf(tmp_path / tag, dtype=tag).read_bytes() for tag in ("Q4_0", "Q8_0")
    }
    files |= {"README.md": b"---\nlicense: mit\n---\nGood.\n", "LICENSE": b"MIT", "config.json": b"{}"}
    files |= {"template": b"<s>{{ .Prompt }}\n", "params": b'{"stop": ["</s>"], "top_k": 5}'}
    with serve_fake_hub(tmp_path / "home") as hub:
        hub.add_repo(SOURCE, files)
        yield hub


def test_tag_downloads_only_that_file(tmp_path, hub):
    with pytest.raises(ToxPruneError, match="OWNER/REPO:QUANTIZATION"):
        prune(SOURCE, WORDS)
    files = tiny.read_directory(output := prune(f"{SOURCE}:q8_0", WORDS).output)
    assert [path.name for path in (tmp_path / "home").rglob("snapshots/*/*.gguf")] == ["tiny-Q8_0.gguf"]
    assert files["LICENSE"] == b"MIT" and b"license: mit" in files["README.md"]
    assert files["Modelfile"].decode().split("\n") == [
        "FROM ./model-Q8_0.gguf",
        'TEMPLATE """<s>{{ .Prompt }}',
        '"""',
        'PARAMETER stop """</s>"""',
        "PARAMETER top_k 5",
        "",
    ]
    hub.repos[SOURCE].commit_files({"tiny-Q8_0.gguf": b"a later revision"})
    assert verify(output, source=SOURCE).ok


def test_push_keeps_other_quantizations(hub):
    outputs = [prune(f"{SOURCE}:{tag}", WORDS, output=f"out-{tag}").output for tag in ("Q4_0", "Q8_0")]
    push(outputs[0], REPO)
    hub.repos[REPO].commit_files(
        {"old-Q8_0.gguf": b"old", "mmproj-Q8_0.gguf": b"projector", "vocab.json": b"{}"}
    )
    with pytest.raises(ToxPruneError, match="--replace"):
        push(outputs[1], REPO)
    result = push(outputs[1], REPO, replace=True)
    assert result.deleted == ["old-Q8_0.gguf", "vocab.json"]
    assert result.kept == ["mmproj-Q8_0.gguf", "model-Q4_0.gguf"]
    assert {*result.kept, "model-Q8_0.gguf"} <= hub.repos[REPO].files.keys()
