"""Turns the images and videos in a request into tiles of pixels, each with a placeholder in the prompt."""
