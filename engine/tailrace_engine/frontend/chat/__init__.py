"""Turns a request's messages and tools into a prompt."""
