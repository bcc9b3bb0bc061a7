"""A ``vllm serve`` at a URL."""

import http.client
import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from multiprocessing.pool import ThreadPool
from time import sleep
from typing import Any
from urllib.parse import urlsplit

import torch

from workbench._base.arguments import as_count
from workbench.wrappers.vllm import versions
from workbench.wrappers.vllm.engine import Completion, Request

COMMAND = (
    "VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --host 127.0.0.1 --logprobs-mode processed_logprobs"
    " (with CUDA_VISIBLE_DEVICES set to a GPU that the trainer does not use)"
)
_IN_FLIGHT = 256  # Each row is a request, with a seed of its own. The server batches them.


class ServerEngine:
    """Connecting checks the server, and changes nothing in it."""

    url: str | None
    dtype: torch.dtype | None
    has_neighbor = False

    def __init__(self, url: str, *, timeout: float = 600.0, retries: int = 3) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._address = urlsplit(self.url)
        if self._address.scheme not in ("http", "https") or not self._address.hostname:
            raise ValueError(f"The url must be like http://127.0.0.1:8000, not {url!r}.")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be above 0, not {timeout}.")
        self.timeout, self.retries = timeout, as_count(retries, "retries", least=0)
        version = (self._call("/version", optional=True) or {}).get("version")
        if not isinstance(version, str):
            raise ValueError(f"{self.url} is not a vLLM server. Start one with: {COMMAND}")
        versions.check(version, f"The server at {self.url}")
        self.context_length = self._call("/v1/models")["data"][0]["max_model_len"]
        # The only token that is allowed has a log-prob of 0, if they are of what was sampled.
        (forced,) = self.complete([([0], dict(max_tokens=1, logprobs=0, allowed_token_ids=[0]))])
        if forced.log_probs[0][0] != 0:
            raise ValueError(
                f"The server at {self.url} gives log-probs from before the temperature. Start it "
                "with --logprobs-mode processed_logprobs."
            )
        self.dtype = None  # Told only in dev mode.
        if info := self._call("/server_info?config_format=json", optional=True):
            name = info["vllm_config"]["model_config"]["dtype"]
            self.dtype = getattr(torch, name.removeprefix("torch."))

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        # These threads are daemons, so neither an error nor Ctrl-C waits for the other requests.
        with ThreadPool(min(len(requests), _IN_FLIGHT) or 1) as pool:
            return list(pool.imap(self._complete, requests))

    def reload(self, folder: str) -> None:
        if self.dtype is None:
            raise ValueError(f"The server at {self.url} takes no weights. Start it with: {COMMAND}")
        try:
            body = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
            self._call("/collective_rpc", body)
        except RuntimeError as error:
            error.add_note(
                f"The server must be able to read {folder}. If it runs on another machine or as "
                "another user, set sync_folder to a folder that both can use, and restart it."
            )
            raise

    def reset_cache(self) -> bool:
        # The requests of an interrupted call may still be running, and would hold their blocks.
        return self._call("/reset_prefix_cache?reset_running_requests=true", {})["success"]

    def close(self) -> None:
        """No connection is kept, and the server is not ours to stop."""

    def _complete(self, request: Request) -> Completion:
        prompt, fields = request
        body = {"prompt": prompt, "return_token_ids": True, "return_tokens_as_token_ids": True}
        body |= versions.PLAIN_SAMPLING | fields
        (reply,) = self._call("/v1/completions", body)["choices"]
        scored = zip(prompt[1:], (reply.get("prompt_logprobs") or [])[1:], strict=False)
        return Completion(
            reply["token_ids"],
            [
                {int(key.removeprefix("token_id:")): value for key, value in step.items()}
                for step in reply["logprobs"]["top_logprobs"]
            ],
            [entries[str(token)]["logprob"] for token, entries in scored],
        )

    def _call(self, path: str, body: dict[str, Any] | None = None, optional: bool = False) -> Any:
        """Every call here is safe to repeat. One that timed out is not, as it may still run."""
        for attempt in range(self.retries + 1):
            sleep(min(0.25 * 2**attempt, 10) if attempt else 0)
            try:
                status, text = self._send(path, body)
            except TimeoutError:
                raise TimeoutError(
                    f"The vLLM server at {self.url} gave no answer in {self.timeout:g} s. Restart "
                    "it if it is stuck, or raise the timeout."
                ) from None
            except (OSError, http.client.HTTPException) as error:
                problem = str(error)
                continue
            problem = f"HTTP {status}: {text[:500]!r}"
            if status in (429, 502, 503, 504):
                continue
            try:
                if status == 200:
                    return json.loads(text)
            except ValueError:
                pass
            if optional:
                return None
            raise RuntimeError(f"The vLLM server at {self.url} failed on {path}, with {problem}.")
        raise ConnectionError(
            f"The vLLM server at {self.url} cannot be reached ({problem}; {self.retries + 1} "
            f"tries). Start it with: {COMMAND}"
        )

    def _send(self, path: str, body: dict[str, Any] | None) -> tuple[int, str]:
        secure = self._address.scheme == "https"
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        with closing(connect(self._address.netloc, timeout=self.timeout)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            headers = {"Content-Type": "application/json"}
            connection.request(method, self._address.path + path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
