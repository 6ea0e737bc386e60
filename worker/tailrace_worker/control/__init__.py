"""Answers control calls, such as `stats`, `drain` and `load_adapter`."""
