"""The transformer: its weights, its forward pass and its cost."""
