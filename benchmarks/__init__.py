"""Speed, memory and fault drills. docs/performance.md has the commands and the figures."""
