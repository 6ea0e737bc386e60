"""`tailrace gateway`."""

from tailrace.gateway.config import GatewayOptions

DEFAULT_GATEWAY_OPTIONS = GatewayOptions()


def gateway(*, options: GatewayOptions = DEFAULT_GATEWAY_OPTIONS) -> None:
    """Serve OpenAI's HTTP API from the queues. SIGTERM or Ctrl-C drains, and a second one stops now."""
    from tailrace.gateway.server import serve  # Imported late, so that --help works without the extra.

    serve(options)
