"""The child process that runs the engine's core, and the worker's handle on it."""
