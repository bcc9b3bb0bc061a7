"""The memory that a sync from two ranks into a real vLLM server takes, for docs/sharding.md.

python -m tests.benchmarks.sharded_sync    (on Linux, in an environment that has vLLM)
"""

import ctypes
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.torchrun import torchrun

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def status(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def extra_memory(function):
    """How far the resident size rises at its peak, in MiB, and the function's result."""
    ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed earlier would hide the rise.
    Path("/proc/self/clear_refs").write_text("5")
    before, result = status("VmRSS"), function()
    return round(status("VmHWM") - before), result


def on_ranks(folder, url):
    import workbench as wb
    from workbench.distributed import ranks, sync

    policy = wb.shard(wb.TransformersWrapper.from_pretrained(folder, device="cpu"))
    sampler = wb.vLLMWrapper.from_pretrained(folder, url=url)
    sizes = [weight.nbytes / 2**20 for weight in policy.parameters()]
    for weight in policy.parameters():
        weight.detach().mul_(1.01)  # So that the probe passes only if the push arrived.
    sync.probe(policy)  # The first pass loads code.

    def report(name, function):
        measured = extra_memory(function)
        rises = ranks.on_each_rank(lambda: measured[0])
        wb.on_first_rank(print, f"{name}: {rises} MiB on the ranks; returned {measured[1]:.2g}")

    wb.on_first_rank(print, f"Model {sum(sizes):.0f} MiB, largest tensor {max(sizes):.0f} MiB")
    for size in (256, 32):
        sampler.bucket_bytes = size << 20
        report(f"Buckets of {size} MiB", partial(wb.on_first_rank, sampler.sync, policy))
    report("Gathering all weights at once", lambda: len(list(sync.weights(policy.model))))


def main():
    from tests.vllm.setups import Server

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(folder, Path(scratch, "log"), "--max-model-len", "256")
        try:
            server.start()
            code, output = torchrun(2, "-m", "tests.benchmarks.sharded_sync", folder, server.url)
        finally:
            server.kill()
    print(output)
    sys.exit(code)


if __name__ == "__main__":
    on_ranks(*sys.argv[1:]) if sys.argv[1:] else main()
