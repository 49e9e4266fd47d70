"""Access to users' files: small texts, the hub, locks, code that a spec names, and the names in a run's folder."""
