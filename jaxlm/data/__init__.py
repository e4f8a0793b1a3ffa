"""From text to batches of tokens, each a function of its step. NumPy only."""
