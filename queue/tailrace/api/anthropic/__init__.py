"""Anthropic's Messages API: its body, its content blocks, and its events."""
