"""Turns the images in a request into tiles of pixels, each with a placeholder in the prompt."""
