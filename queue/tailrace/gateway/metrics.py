"""The gateway's Prometheus metrics. No label's value comes from a caller, so their number is bounded."""

from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tailrace.gateway.tenants.api_keys import ApiKey
from tailrace.wire.messages import Usage

_PREFIX = "tailrace_gateway_"
_SECONDS = 0.01, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300


class TenantMetrics:
    """Each tenant has its own series, so that a scrape by one touches none of the others'."""

    def __init__(self, tenant: str) -> None:
        self._tenant, by_route = tenant, ["tenant", "route"]
        self._open = Gauge(f"{_PREFIX}open_calls", "Calls under way.", ["tenant"], registry=None)
        self._calls = Counter(
            f"{_PREFIX}calls", "Calls that have ended.", [*by_route, "status"], registry=None
        )
        self._seconds = Histogram(
            f"{_PREFIX}call_seconds",
            "From a call's start to its end.",
            by_route,
            registry=None,
            buckets=_SECONDS,
        )
        self._tokens = Counter(
            f"{_PREFIX}tokens", "Tokens of finished requests.", ["tenant", "queue", "kind"], registry=None
        )
        self.open_calls = self._open.labels(tenant)

    def record_call(self, route: str, status: int, seconds: float) -> None:
        self._calls.labels(self._tenant, route, status).inc()
        self._seconds.labels(self._tenant, route).observe(seconds)

    def record_usage(self, queue: str, usage: Usage) -> None:
        self._tokens.labels(self._tenant, queue, "prompt").inc(usage.prompt_tokens)
        self._tokens.labels(self._tenant, queue, "completion").inc(usage.completion_tokens)

    def collect(self) -> Iterable[Metric]:
        for metric in self._open, self._calls, self._seconds, self._tokens:
            yield from metric.collect()


class GatewayMetrics:
    def __init__(self) -> None:
        self._tenants: dict[str | None, TenantMetrics] = {}

    def of(self, tenant: str | None) -> TenantMetrics:
        """Calls without a known key belong to the tenant None."""
        if tenant not in self._tenants:
            self._tenants[tenant] = TenantMetrics(tenant or "")
        return self._tenants[tenant]

    def render(self, key: ApiKey, is_keys_file_broken: bool) -> bytes:
        """What the caller with this key may see. This is thread-safe."""
        sees_all = key.sees_all_metrics or key.tenant is None
        families: dict[str, Metric] = {}
        for tenant in list(self._tenants.values()) if sees_all else [self._tenants[key.tenant]]:
            for family in tenant.collect():
                samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        if sees_all:
            name, meaning = f"{_PREFIX}keys_file_broken", "1 while the keys file cannot be reloaded."
            families[name] = GaugeMetricFamily(name, meaning, value=is_keys_file_broken)
        return generate_latest(_Collected(families.values()))


@dataclass
class _Collected(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families
