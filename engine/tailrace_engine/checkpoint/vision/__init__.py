"""What each family's checkpoint says of its vision tower and its processors. Nothing here imports torch."""
