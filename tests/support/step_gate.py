"""Holds a worker's engine before each step, so that a test can count steps and need not time them."""

import asyncio
import os
import pkgutil
import socket

GATED_CORE = "tests.support.step_gate:gated_core"
GATE_VARIABLE = "STEP_GATE"


class StepGate:
    """Open one with `with StepGate() as gate:`, and pass it to one `WorkerProcess`."""

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]
        self._core = None
        self._blocks_in_use = None
        return self

    def __exit__(self, *exception):
        self._listener.close()
        if self._core:
            self._core.close()

    async def blocks_in_use(self):
        """Waits until the engine is about to step. It has then applied every command that had reached it."""
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(60):
            if self._core is None:
                self._core, _ = await loop.sock_accept(self._listener)
            if self._blocks_in_use is None:
                self._blocks_in_use = int(await loop.sock_recv(self._core, 32))
        return self._blocks_in_use

    async def allow(self, steps=1):
        for _ in range(steps):
            await self.blocks_in_use()
            self._blocks_in_use = None
            self._core.send(b".")

    async def allow_until(self, condition):
        """Step until an async function returns something true.

        The wait after each step doubles, so a slow worker is allowed only a few steps too many.
        """
        patience = 0.01
        async with asyncio.timeout(120):
            while not await condition():
                await self.allow()
                await asyncio.sleep(patience)
                patience = min(2 * patience, 1.0)

    def open(self):
        """Let every later step through."""
        self._core.shutdown(socket.SHUT_WR)


def gated_core(checkpoint, config):
    port, factory = os.environ[GATE_VARIABLE].split()
    core = pkgutil.resolve_name(factory)(checkpoint, config)
    gate, step = socket.create_connection(("127.0.0.1", int(port))), core.step

    def step_when_allowed():
        gate.sendall(b"%d" % (core.info.kv_blocks - core.load().free_blocks))
        gate.recv(1)
        return step()

    core.step = step_when_allowed
    return core
