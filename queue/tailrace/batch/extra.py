"""Names the extra `tables` where a batch needs one of its packages."""

from importlib.util import find_spec

from tailrace.wire.errors import TailraceError


def require(module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise TailraceError(
            f"{purpose} needs Tailrace's tables extra (no module '{module}'): install Tailrace again with "
            '[tables] added, as pip install ".[tables]" does in a clone'
        )
