"""vLLM as a policy, in this process or behind a server."""
