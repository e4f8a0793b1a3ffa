"""What keeps a run alive and right: snapshots, the divergence guard, the watchdog, signals and the folder lock."""
