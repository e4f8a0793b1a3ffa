"""Using a model without changing it."""
