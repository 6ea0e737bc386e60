"""The step loop and the scheduler. They know only tokens, and hold no tensor."""
