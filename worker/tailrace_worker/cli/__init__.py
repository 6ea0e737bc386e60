"""The commands that need a model. `tailrace.cli` loads each by name, and only when it is run."""
