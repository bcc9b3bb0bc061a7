"""What needs no vLLM: versions, and the faults of a server that a real one will not show."""

import json
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from pathlib import Path

import pytest

import workbench as wb
from tests.tiny import tiny_policy
from workbench.cli.main import main
from workbench.wrappers.vllm import server as vllm_server
from workbench.wrappers.vllm import versions as vllm_versions


def completion(log_prob):
    logprobs = {"top_logprobs": [{"token_id:0": log_prob}]}
    return {"choices": [{"token_ids": [0], "logprobs": logprobs}]}


class Fake(BaseHTTPRequestHandler):
    """Gives each path's answers in turn, and then the last again. A number is a status."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(self.path)
        answers = self.server.answers.get(self.path, [404])
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        self.send_response_only(answer if isinstance(answer, int) else 200)
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    do_POST = do_GET


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_server, "sleep", lambda seconds: None)
    tiny_policy().save(tmp_path)
    with HTTPServer(("127.0.0.1", 0), Fake) as server:
        server.asked, server.answers = [], {"/version": [{"version": "0.32.0"}]}
        server.answers["/v1/models"] = [{"data": [{"max_model_len": 64}]}]
        server.answers["/v1/completions"] = [completion(0.0)]
        url = f"http://127.0.0.1:{server.server_port}"
        server.connect = lambda **more: wb.vLLMWrapper.from_pretrained(tmp_path, url=url, **more)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "path, answer, error, message",
    [
        ("/version", b"<html>", ValueError, "not a vLLM server"),
        ("/version", {"version": "0.11.0"}, ImportError, "0.11.0, which is not supported"),
        ("/v1/completions", completion(-3.0), ValueError, "--logprobs-mode processed_logprobs"),
        ("/v1/completions", 400, RuntimeError, "HTTP 400"),
    ],
)
def test_the_wrong_server_is_refused_at_once(fake, path, answer, error, message):
    fake.answers[path] = [answer]
    with pytest.raises(error, match=message):
        fake.connect()
    assert fake.asked.count(path) == 1


def test_retries_are_bounded(fake):
    fake.answers["/v1/completions"][:0] = [503] * 5
    with pytest.raises(ConnectionError, match="3 tries"):
        fake.connect(retries=2)
    assert fake.connect(retries=2).context_length == 64
    assert fake.asked.count("/v1/completions") == 6


def test_a_server_that_is_not_in_dev_mode_takes_no_weights(fake):
    with pytest.raises(ValueError, match="VLLM_SERVER_DEV_MODE=1"):
        fake.connect().sync(tiny_policy())


def test_bad_options_are_refused_before_the_server_is_asked(fake):
    for options in ({"top_p": 0.9}, {"engine_options": {"dtype": "half"}}, {"timeout": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            fake.connect(**options)
    assert not fake.asked


@pytest.mark.parametrize("version", [None, "0.26.0", "0.36.0rc1", "1.0.0"])
def test_a_missing_or_unsupported_release_says_what_to_install(version, monkeypatch, capsys):
    def find(name, real=metadata.version):
        return (version or real("no such package")) if name == "vllm" else real(name)

    monkeypatch.setattr(metadata, "version", find)
    assert main(["demo", "--backend", "vllm"]) == 1
    assert "pip install 'vllm>=0.27,<0.36'" in capsys.readouterr().err


def test_the_extra_has_the_supported_range():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [vllm_versions.REQUIREMENT]
    for version in ("0.27.0", "0.32.0+cpu", "0.35.1"):
        vllm_versions.check(version, "It")
