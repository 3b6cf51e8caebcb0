"""Run llama.cpp and Ollama on loopback, each with a dedicated port and home directory."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest

# The directories that contain llama-server, llama-quantize and ollama, in PATH syntax.
RUNTIME_SEARCH_PATH = os.environ.get("TOXPRUNE_RUNTIMES", "")
CONVERTER = os.environ.get("TOXPRUNE_CONVERTER", "")  # llama.cpp's convert_hf_to_gguf.py
requires_runtimes = pytest.mark.skipif(
    not (RUNTIME_SEARCH_PATH and CONVERTER), reason="needs TOXPRUNE_RUNTIMES and TOXPRUNE_CONVERTER"
)
_STARTUP_TIMEOUT_SECONDS = 60
_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run_command(*command, env=None, stdin=b""):
    process = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, env=env)
    assert process.returncode == 0, process.stderr[-2000:].decode(errors="replace")
    return process.stdout


def run_program(name, *arguments, stdin=b""):
    return run_command(_find_program(name), *arguments, stdin=stdin)


def tokenize_with_llama_cpp(gguf_path, text):
    flags = ["--stdin", "--ids", "--no-bos", "--no-escape"]
    return json.loads(run_program("llama-tokenize", "-m", gguf_path, *flags, stdin=text.encode()))


def to_gguf(model_directory, gguf_path, quantization=None):
    run_command(sys.executable, CONVERTER, model_directory, "--outfile", gguf_path, "--outtype", "f16")
    if quantization is None:
        return gguf_path
    quantized = gguf_path.with_suffix(f".{quantization}.gguf")
    run_program("llama-quantize", gguf_path, quantized, quantization)
    return quantized


def _find_program(name):
    path = shutil.which(name, path=RUNTIME_SEARCH_PATH)
    assert path, f"TOXPRUNE_RUNTIMES names no directory with {name}."
    return os.path.realpath(path)


def _find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _request_json(port, path, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"}
    )
    with _NO_PROXY_OPENER.open(request, timeout=600) as response:
        return json.load(response)


@contextmanager
def _run_server(command, port, health_path, log_path, env=None):
    with log_path.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=env) as server:
        try:
            deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
            while not _is_responding(port, health_path):
                assert server.poll() is None and time.monotonic() < deadline, log_path.read_text()[-2000:]
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


def _is_responding(port, path):
    with suppress(OSError):
        return bool(_request_json(port, path))
    return False


class _Server:
    """A server on a loopback port."""

    def __init__(self, port):
        self._port = port
        self.url = f"http://127.0.0.1:{port}/v1"


class LlamaServer(_Server):
    """A client for llama-server's native API."""

    def apply_template(self, messages):
        return _request_json(self._port, "/apply-template", {"messages": messages})["prompt"]

    def encode(self, text, add_special_tokens=False):
        request = {"content": text, "add_special": add_special_tokens}
        return _request_json(self._port, "/tokenize", request)["tokens"]

    def complete(self, prompt, max_new_tokens):
        """Return the prompt's length in tokens, and its greedy continuation."""
        response = _request_json(
            self._port, "/completion", {"prompt": prompt, "n_predict": max_new_tokens, "temperature": 0}
        )
        return response["tokens_evaluated"], response["content"]

    def generate_ids(self, prompt, max_new_tokens):
        """Return greedy token ids. The grammar keeps a random model's text valid UTF-8."""
        request = {"prompt": prompt, "n_predict": max_new_tokens, "temperature": 0, "return_tokens": True}
        request |= {"ignore_eos": True, "grammar": "root ::= [ -~]*"}
        return _request_json(self._port, "/completion", request)["tokens"]

    def render_chat(self, question):
        request = {"messages": [{"role": "user", "content": question}]}
        return _request_json(self._port, "/apply-template", request)["prompt"]

    def chat_batch(self, questions, max_new_tokens):
        request = {"prompt": list(map(self.render_chat, questions)), "n_predict": max_new_tokens}
        responses = _request_json(self._port, "/completion", request | {"temperature": 0})
        return [response["content"] for response in sorted(responses, key=lambda item: item["index"])]


class Ollama(_Server):
    """A client for Ollama's native API."""

    def complete(self, prompt, max_new_tokens):
        response = self._generate(prompt, max_new_tokens, raw=True)
        return response["prompt_eval_count"], response["response"]

    def chat_batch(self, questions, max_new_tokens):
        return [self._generate(question, max_new_tokens, raw=False)["response"] for question in questions]

    def show_model(self):
        return _request_json(self._port, "/api/show", {"model": "pruned"})

    def _generate(self, prompt, max_new_tokens, raw):
        options = {"num_predict": max_new_tokens, "temperature": 0, "repeat_penalty": 1, "num_thread": 1}
        request = {"model": "pruned", "prompt": prompt, "raw": raw, "stream": False, "options": options}
        return _request_json(self._port, "/api/generate", request)


@contextmanager
def serve_llama_cpp(model, log_directory=None, slot_count=1, arguments=()):
    """Serve `model`: a GGUF file, or an output directory."""
    gguf = min(model.glob("*.gguf")) if model.is_dir() else model
    log_directory = log_directory or gguf.parent
    log_directory.mkdir(exist_ok=True)
    port = _find_free_port()
    command = [_find_program("llama-server"), "-m", gguf, "--host", "127.0.0.1", "--port", str(port)]
    with _run_server(
        [*command, "-c", str(max(512, 256 * slot_count)), "-np", str(slot_count), "-t", "1", *arguments],
        port,
        "/health",
        log_directory / "llama-server.log",
    ):
        yield LlamaServer(port)


@contextmanager
def serve_ollama(model, home_directory):
    """Import `model`, a GGUF file or a directory with a Modelfile, and serve it."""
    port, program = _find_free_port(), _find_program("ollama")
    home_directory.mkdir()
    modelfile = (model if model.is_dir() else home_directory) / "Modelfile"
    if not model.is_dir():
        modelfile.write_text(f"FROM {model}\n")
    instance_env = {
        "HOME": home_directory,
        "OLLAMA_MODELS": home_directory / "models",
        "OLLAMA_HOST": f"127.0.0.1:{port}",
    }
    env = instance_env | {"PATH": os.environ["PATH"], "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "512"}
    with _run_server([program, "serve"], port, "/api/version", home_directory / "log", env):
        run_command(program, "create", "pruned", "-f", modelfile, env=env)
        yield Ollama(port)
