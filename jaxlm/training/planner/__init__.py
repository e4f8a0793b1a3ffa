"""What a run would need on a target, and which settings suit it, worked out without the target."""
