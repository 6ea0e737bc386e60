"""What the Responses API keeps: stored responses, and those that run in the background."""
