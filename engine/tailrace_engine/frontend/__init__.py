"""The frontend turns a request into tokens for the core, and the core's tokens into results and progress."""
