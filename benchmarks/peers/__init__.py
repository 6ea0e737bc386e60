"""Scripts that a benchmark runs with a peer's own Python, where nothing of Tailrace is installed."""
