"""`jaxlm plan`: what a run would need on a target, and which settings suit it, without access to the target."""
