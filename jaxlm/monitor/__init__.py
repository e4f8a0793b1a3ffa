"""What a run tells its user: metrics, events, progress, trackers, traces and the report."""
