"""The prefix tree: sampling and scoring that compute each distinct prefix once."""
