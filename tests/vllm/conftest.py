"""Real engines, on a tiny random model. `scripts/test-vllm` runs these tests."""

import importlib.util

import pytest

import workbench as wb
from tests.tiny import tiny_tokenizer
from tests.vllm.setups import Server, small_model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("vLLM is not installed. Run `make test-vllm`.")
    folder = tmp_path_factory.mktemp("model")
    model = small_model()
    # A server takes these for its defaults, and none of them may apply.
    model.generation_config.update(do_sample=True, top_k=3, top_p=0.5, repetition_penalty=1.5)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def server(model_folder, tmp_path_factory):
    server = Server(model_folder, tmp_path_factory.mktemp("server") / "log")
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="session")
def server_url(server):
    """Sync before you sample: it has the weights of whichever test came before."""
    return server.url


@pytest.fixture(scope="module")
def engine(model_folder):
    options = {"kv_cache_memory_bytes": 32 << 20}
    with wb.vLLMWrapper.from_pretrained(model_folder, engine_options=options) as wrapper:
        yield wrapper


@pytest.fixture(scope="module")
def served(model_folder, server_url):
    return wb.vLLMWrapper.from_pretrained(model_folder, url=server_url)
