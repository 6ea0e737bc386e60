from collections import Counter
from types import SimpleNamespace

import pytest

from tailrace.gateway.batches.fairness import FairShare


def turns_of(lines, slots, rounds=120):
    """How many rounds each line runs for, if it has that many endless batches."""
    jobs = [
        SimpleNamespace(id=f"{order}-{number:03}", tenant=line[0], queue=line[1])
        for order, (line, count) in enumerate(lines.items())
        for number in range(count)
    ]
    share, running, turns = FairShare(), [], Counter()
    for _ in range(rounds):
        share.observe(running)
        while len(running) < slots:
            running.append(min((job for job in jobs if job not in running), key=share.rank))
            share.add(running[-1])
        turns.update(job.tenant + job.queue for job in running)
        if displaced := share.to_displace([job for job in jobs if job not in running], running):
            running.remove(displaced)
    return turns


@pytest.mark.parametrize(
    ("lines", "slots", "expected"),
    [
        ({"aq": 50, "bq": 2}, 4, {"aq": 240, "bq": 240}),
        ({"aq": 50, "bq": 1, "cq": 1}, 1, {"aq": 40, "bq": 40, "cq": 40}),
        ({"aq": 9, "bq": 9, "cq": 9, "dq": 9}, 2, dict.fromkeys(["aq", "bq", "cq", "dq"], 60)),
        ({"aq": 9, "ar": 1, "bq": 1}, 1, {"aq": 30, "ar": 30, "bq": 60}),
    ],
)
def test_tenants_get_equal_turns_however_many_batches_and_queues_they_have(lines, slots, expected):
    assert turns_of(lines, slots) == pytest.approx(expected, abs=1)
