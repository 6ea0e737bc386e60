"""Token mixers that keep a state of fixed size in place of keys and values."""
