"""Keep connections off a primary that has become a replica.

A failover behind one address (a DNS name, a Service, a proxy) leaves open connections on the old primary.
Only a new connection follows the address, so a connection that finds itself on a replica is closed.
"""

import time
from typing import Any

from redis.exceptions import MasterDownError, ReadOnlyError, ResponseError

# A replica serves reads without complaint, however far behind it is, so a reader has to ask for the role.
ROLE_FRESH_SECONDS = 1.0


def on_primary_only(connection_class: Any) -> Any:
    class PrimaryConnection(connection_class):  # type: ignore[misc]
        _role_stale_at = 0.0

        async def disconnect(self, *arguments: Any, **keywords: Any) -> None:
            self._role_stale_at = 0.0
            await super().disconnect(*arguments, **keywords)

        async def check_health(self) -> None:
            """redis-py calls this before it sends a command or a pipeline."""
            if time.monotonic() < self._role_stale_at:
                return
            if await self._role() == b"replica":
                await self.disconnect()
                raise ReadOnlyError("the server is a replica, and Tailrace needs the primary")
            self._role_stale_at = time.monotonic() + ROLE_FRESH_SECONDS

        async def read_response(self, *arguments: Any, **keywords: Any) -> Any:
            try:
                return await super().read_response(*arguments, **keywords)
            except ResponseError as error:
                if is_from_replica(error):
                    self.mark_for_reconnect()  # The pool closes it once the rest of a pipeline has been read.
                raise

        async def _role(self) -> bytes | None:
            """No ACL can forbid HELLO, unlike ROLE and INFO, but a proxy may not know the command."""
            await self.send_command("HELLO", check_health=False)
            try:
                reply: list[bytes] = await self.read_response()
            except ResponseError:
                return None
            return dict(zip(reply[::2], reply[1::2], strict=True)).get(b"role")

    return PrimaryConnection


def is_from_replica(error: BaseException) -> bool:
    """A primary that is demoted ends each blocking read with UNBLOCKED."""
    return isinstance(error, ReadOnlyError | MasterDownError) or str(error).startswith("UNBLOCKED")
