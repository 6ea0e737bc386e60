"""A batch's results as a table: the input's columns beside the answers. Needs the extra `tables`."""
