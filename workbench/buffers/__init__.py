"""Replay buffers: storages, samplers and saving."""
