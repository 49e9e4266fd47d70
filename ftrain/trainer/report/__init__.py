"""A run's reporting: metrics, terminal output, experiment trackers and profiles."""
