"""The control plane: the status of a queue and its workers, and calls that run methods on workers."""
