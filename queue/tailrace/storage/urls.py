"""Which URLs name a bucket, and how a URL is shown. This module needs no obstore."""

import re

from tailrace.safe_text import excerpt

BUCKET_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl")

_SECRETS = re.compile(
    r"(?<=://)[^/\s@]*:(?![0-9]+/)[^\s@]*@"  # A password may have a slash, as AWS's secret keys do.
    r"|(?:(?<=http://)|(?<=https://))[^/\s@]*@"  # Over HTTP, a token may stand in for the user.
    r"|\?[^\s=]+=\S*"  # The query of a signed URL.
)


def without_secrets(text: str) -> str:
    return _SECRETS.sub("", text)


def cause_of(error: Exception) -> str:
    """obstore's message on one line. It quotes the request's URL, and ends with a dump of its own state."""
    return excerpt(" ".join(without_secrets(str(error).partition("\n\nDebug source")[0]).split()), 500)
