"""Environments, their specs, and the graph of transforms around them."""
