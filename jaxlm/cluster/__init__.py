"""The supervisor of a run's processes, and the places where it can start them. Never opens an accelerator."""
