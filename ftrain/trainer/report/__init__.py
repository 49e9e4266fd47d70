"""What a run tells of itself: metrics, the terminal, trackers and profiles."""
