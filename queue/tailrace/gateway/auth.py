"""Who is calling: API keys, and the Host and Origin checks that stand in for them on loopback."""

import ipaddress
import re
from collections.abc import Mapping

from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.tenants.api_keys import ANYONE, ApiKey, KeyRing
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError, TailraceError

_HOST_PORT = re.compile(r":[0-9]*\Z")


class Authenticator:
    def __init__(self, options: GatewayOptions, is_on_loopback: bool) -> None:
        self.keys = KeyRing(options)
        self.needs_key = len(self.keys) > 0
        if not (is_on_loopback or self.needs_key or options.allow_anonymous):
            raise TailraceError(
                f"--host {excerpt(options.host)} has no API keys, so anyone who can reach it could use the "
                "models: give --api-keys-file or TAILRACE_API_KEY, or --allow-anonymous to serve everyone"
            )
        self._checks_host = is_on_loopback and not self.needs_key
        self._host_names = {name.lower() for name in ("localhost", options.host, *options.allow_host)}

    def key_of(self, headers: Mapping[str, str]) -> ApiKey:
        """Raises `RequestError` for a caller who is refused."""
        if self._checks_host:
            self._check_host(headers.get("host", "localhost"))
        if not self.needs_key:
            return ANYONE
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # A client may send both headers, with a placeholder in the one that it was not given a key for.
        given = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(given):
            problem = "an API key is needed: send `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise RequestError("invalid_api_key", problem)
        for text in given:
            if key := self.keys.find(text.strip()):
                return key
        raise RequestError("invalid_api_key", "the API key is not known")

    def check_form_origin(self, headers: Mapping[str, str]) -> None:
        """Any web page can have a browser post a form, but it cannot add a key or hide its origin."""
        if self.needs_key or (origin := headers.get("origin")) is None:
            return
        site = origin.partition("://")[2]
        if site != headers.get("host") and _name_of(site) not in self._host_names:
            raise RequestError(
                "unknown_origin",
                f"a page of '{excerpt(origin)}' may not call this gateway: "
                "start it with --allow-host or with API keys",
            )

    def _check_host(self, host: str) -> None:
        """In DNS rebinding a web page points its own name at loopback, but still sends that name as Host."""
        name = _name_of(host)
        try:
            if name not in self._host_names:
                ipaddress.ip_address(name)
        except ValueError:
            raise RequestError(
                "unknown_host",
                f"this gateway is not called '{excerpt(name)}': start it with --allow-host or with API keys",
            ) from None


def _name_of(host: str) -> str:
    return _HOST_PORT.sub("", host).strip("[]").lower()
