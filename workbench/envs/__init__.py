"""Environments, their specs, and the graph of transforms around them."""

from workbench.envs.base import EnvBase
from workbench.envs.graph.transformed import TransformedEnv

# `append_transform` returns this subclass of EnvBase, which the base class's module cannot import.
EnvBase._with_transform = TransformedEnv
