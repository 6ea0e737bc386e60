"""Splits a chat's reply into reasoning, content and tool calls, and writes the grammars that hold them."""
