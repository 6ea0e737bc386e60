"""A signing key, and a pickle that shows whether it was loaded."""

import os

from tailrace.wire.signing import read_key

SECRET = "0123456789abcdef-a-test-key"
KEY = read_key(SECRET)


class MakesFolder:
    """Shows whether its pickle was loaded."""

    def __init__(self, path):
        self.path = str(path)

    def __call__(self, output, logits):
        return logits

    def __reduce__(self):
        return os.mkdir, (self.path,)
