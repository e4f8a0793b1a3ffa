"""Saving and loading trees of sharded arrays, so that a damaged byte is never loaded unnoticed."""
