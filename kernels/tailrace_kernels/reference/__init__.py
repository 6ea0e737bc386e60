"""The back end in plain torch, which the others are tested against."""
