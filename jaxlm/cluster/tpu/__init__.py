"""Training on a Cloud TPU pod: the launcher on the user's machine, and what it leaves running on the pod."""
