"""Configs and weights in the layout of `transformers`, in and out, with no PyTorch."""
