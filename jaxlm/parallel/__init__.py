"""Processes, devices, and how arrays are laid over them."""
