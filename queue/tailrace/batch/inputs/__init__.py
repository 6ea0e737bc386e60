"""Reads a batch's input as rows. Start at `sources.find_sources` and `files.file_rows`."""
