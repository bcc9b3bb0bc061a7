"""Transforms, the graph that orders them, and the env that runs them."""
