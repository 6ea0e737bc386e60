"""`/v1/responses`: its body, the items of its conversations, and its events."""
