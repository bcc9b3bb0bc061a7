"""A model that vLLM can run, a server of it, and an oracle."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

import workbench as wb
from tests.tiny import plain_log_probs, tiny_model, tiny_tokenizer
from workbench.distributed import sync
from workbench.wrappers.vllm.staging import Staging, load_skeleton

CONTEXT = 512
LONG = torch.arange(150) * 7 % 250 + 2  # More than a cache block, of 32 tokens or of 128.


def small_model(seed=0, family="llama", **settings):
    """The llama has tied weights. vLLM's attention needs heads of 32."""
    settings = dict(hidden_size=64, head_dim=32, max_position_embeddings=CONTEXT) | settings
    return tiny_model(family, seed, **settings)


def small_policy(seed=0, **options):
    return wb.TransformersWrapper(small_model(seed), tiny_tokenizer(), **options)


def save_multimodal(folder, **settings):
    """A checkpoint like Qwen3.5's, of which ``AutoModelForCausalLM`` loads the text half."""
    text = small_model(family="qwen3_5", **settings).config.to_dict()
    vision = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=1, out_hidden_size=64)
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


def staged(folder):
    """What a sync would write for an engine of this checkpoint, by name."""
    policy = wb.TransformersWrapper.from_pretrained(folder, device="cpu")
    skeleton, _ = load_skeleton(policy.model.config.name_or_path, None, {})
    staging = Staging(skeleton, None)
    staging.add(list(sync.weights(policy.model)), None)
    (file,) = Path(staging.whole()).iterdir()
    weights = load_file(file)
    staging.discard()
    return weights


def reset(wrapper, policy):
    wrapper.temperature, wrapper.max_new_tokens, wrapper.input_mode = 1.0, 6, None
    wrapper.generator = torch.Generator().manual_seed(0)
    wrapper.sync(policy)
    return wrapper


@torch.no_grad()
def sampling_gap(wrapper, model, prompts=(LONG, LONG, LONG[:5])):
    """How far the log-probs of new samples are from a plain forward pass of `model`."""
    gaps = []
    for prompt, sample in zip(prompts, wrapper.sample(prompts, [6] * len(prompts)), strict=True):
        row = torch.cat([prompt, sample.tokens])
        wanted = plain_log_probs(model, row, wrapper.temperature or 1.0)[len(prompt) :]
        gaps.append(float((sample.log_probs - wanted).abs().max()))
    return max(gaps)


class Server:
    """`vllm serve` on 127.0.0.1, in a process group of its own."""

    def __init__(self, folder, log, *flags):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.url, self.log, self.process = f"http://127.0.0.1:{self.port}", log, None
        self.command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
        self.command += f"""--host 127.0.0.1 --port {self.port} --dtype float32 --enforce-eager
            --logprobs-mode processed_logprobs --kv-cache-memory-bytes {32 << 20}""".split()
        self.command += flags

    def start(self):
        settings = """VLLM_SERVER_DEV_MODE=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1
            VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_ENABLE_V1_MULTIPROCESSING=0
            VLLM_LOGGING_LEVEL=INFO TORCHDYNAMO_DISABLE=1 OMP_NUM_THREADS=1"""
        env = os.environ | dict(pair.split("=") for pair in settings.split())
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.command, env=env, stdout=log, stderr=log, start_new_session=True
            )
        for _ in range(3000):
            if "Application startup complete" in self.log.read_text():
                return
            if self.process.poll() is not None:
                break
            time.sleep(0.2)
        raise RuntimeError(f"The server did not start:\n{self.log.read_text()[-5000:]}")

    def send(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process is not None:
            with suppress(ProcessLookupError):
                self.send(signal.SIGKILL)
            self.process.wait()
            self.process = None
