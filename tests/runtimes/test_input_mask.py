"""llama-server masks chat messages with the template that `prune --mask-input` writes."""

import pytest
import tiny
from runtime_programs import CONVERTER, RUNTIME_SEARCH_PATH, serve_llama_cpp, to_gguf

from toxprune_surgery import WordList, prune

pytestmark = pytest.mark.skipif(
    not (RUNTIME_SEARCH_PATH and CONVERTER), reason="needs TOXPRUNE_RUNTIMES and TOXPRUNE_CONVERTER"
)


def test_llama_server_masks_messages_and_not_the_template(tmp_path):
    source = tiny.save_chatml_checkpoint(tmp_path / "source")
    (source / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    words = WordList(["darn", "heck*", "oh bother", "блин", "assistant", "a'}}b"], keep=["darn good"])
    output = prune(source, words, output=tmp_path / "out", mask_input=True, verify="files").output
    text = "DARN, darn good, darné; Oh-Bother hecklers “Блин” блины assistant a'}}b"
    expected = "<s>user\n***, darn good, darné; *** *** “***” блины *** ***</s>\n<s>assistant\n"
    gguf = to_gguf(output, tmp_path / "model.gguf")
    with serve_llama_cpp(gguf, arguments=["--chat-template-file", output / "llama_cpp.jinja"]) as server:
        for content in (text, [{"type": "text", "text": text}]):
            # The server removes a leading BOS token, which its tokenizer adds again.
            prompt = server.apply_template([{"role": "user", "content": content}])
            assert prompt.removeprefix("<s>") == expected.removeprefix("<s>")
