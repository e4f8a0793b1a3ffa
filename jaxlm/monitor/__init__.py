"""What a run tells its user: metrics, events and progress."""
