"""Returns, advantages and losses."""
