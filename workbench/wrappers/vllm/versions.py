"""The vLLM releases that are supported, and the sampling fields that they differ in."""

import re
from importlib import metadata

# 0.27 is the first release for torch 2.13. `scripts/check-vllm-release` reads a release's source
# for all that this package relies on; run it before the range is widened.
OLDEST, NEWEST = (0, 27), (0, 35)
REQUIREMENT = f"vllm>=0.{OLDEST[1]},<0.{NEWEST[1] + 1}"
_INSTALL = (
    f"For a GPU: pip install '{REQUIREMENT}'. For a CPU, the wheel has no kernels: build it with "
    "scripts/install-vllm-cpu."
)
# Turns off each default of a server that would change the distribution. One that lacks a field, as
# 0.27 lacks `watermarking`, ignores it.
PLAIN_SAMPLING = {
    **{"top_p": 1.0, "top_k": 0, "min_p": 0.0, "watermarking": False},
    **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
}


def check(version: str, where: str) -> None:
    """Raise unless ``version`` is supported."""
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not OLDEST <= release <= NEWEST:
        raise ImportError(f"{where} has vLLM {version}, which is not supported. {_INSTALL}")


def installed() -> str:
    """The version in this environment, found without the cost of importing it."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise ImportError(f"vLLM is not installed. {_INSTALL}") from None
    check(version, "This environment")
    return version
