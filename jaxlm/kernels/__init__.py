"""The two computations that must not be done naively: attention and the output head's loss."""
