"""llama.cpp as an oracle: its server on loopback, computing in float32. `.ci/services` installs it."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time

import pytest

_EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]


def program(name):
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"needs llama.cpp's {name}")
    return [name, "--offline", "--threads", "1", "--fit", "off", "--no-warmup"]


class Server:
    def __init__(self, port):
        self._port = port

    def ask(self, path, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=300)) as connection:
            connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            if response.status != 200:
                raise OSError(f"{path}: {response.read()}")
            return json.load(response)

    def tokenize(self, text):
        return self.ask("/tokenize", content=text, add_special=True)["tokens"]

    def complete(self, prompt, max_tokens, **options):
        """Greedy. `content`, `tokens` and `stop_type` are in the result."""
        return self.ask(
            "/completion", prompt=prompt, n_predict=max_tokens, temperature=0, return_tokens=True, **options
        )

    def chat(self, messages, max_tokens):
        """The greedy answer, why it ended, and the number of tokens in the prompt."""
        result = self.ask("/v1/chat/completions", messages=messages, max_tokens=max_tokens, temperature=0)
        choice = result["choices"][0]
        return choice["message"]["content"], choice["finish_reason"], result["usage"]["prompt_tokens"]


@contextlib.contextmanager
def serving(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port), "--parallel", "1", "--ctx-size", "512"]
    command = [*program("llama-server"), "--model", model, *address, *_EXACT, *flags]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            server, deadline = Server(port), time.monotonic() + 120
            while not _is_ready(server):
                assert process.poll() is None, "llama.cpp cannot load the model"
                assert time.monotonic() < deadline
                time.sleep(0.02)
            yield server
        finally:
            process.kill()
            log.seek(0)
            print(log.read()[-1500:].decode(errors="replace") if process.wait() != -9 else "", end="")


def _is_ready(server):
    with contextlib.suppress(OSError):
        return server.tokenize("") is not None


def perplexity(model, text_file, *flags):
    command = [*program("llama-perplexity"), "--model", model, "--file", text_file, *flags]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)[1])
