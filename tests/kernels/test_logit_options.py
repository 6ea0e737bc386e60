"""Each back end's masks, bans, biases and penalties, against the rules written out in plain Python."""

import random
from math import inf

import numpy as np
import pytest
import torch

from tailrace_kernels import load_kernels
from tailrace_kernels.logit_options import ABSENT, ROW_OPTIONS, LogitOptions, mask_words
from tailrace_kernels.triton import logit_options
from tests.support.interpreter import DEVICE, quiet_interpreter

pytestmark = quiet_interpreter
VOCABULARY, POSITIONS = 75, 50
COMMON = [0, 31, 32, 74]  # so that options often name the same tokens


@pytest.fixture(params=["cpu", "reference", "triton"])
def kernels(request, monkeypatch):
    monkeypatch.setattr(logit_options, "_WORD_TILE", 2)
    if DEVICE.type == "cpu":  # so that a sequence takes several tiles
        monkeypatch.setattr(logit_options, "_TILE", 16)
    return load_kernels(
        request.param, DEVICE if request.param == "triton" else torch.device("cpu"), torch.float32
    )


def random_row(rng):
    def some(count):
        return [rng.choice(COMMON) if rng.random() < 0.7 else rng.randrange(VOCABULARY) for _ in range(count)]

    options = {
        "mask": {*some(90)},
        "allowed": {*some(rng.choice([1, 3, 90]))},
        "banned": [some(rng.randint(1, 4)) for _ in range(rng.choice([1, 3, 20]))],
        "stops": sorted({*some(rng.choice([2, 80]))}),
        "biases": {token: rng.uniform(-5, 5) for token in some(rng.choice([2, 80]))},
        "repetition": rng.choice([0.7, 1.3]),
        "frequency": rng.uniform(-2, 2),
        "presence": rng.uniform(-2, 2),
    }
    row = {name: value for name, value in options.items() if rng.random() < 0.5}
    return row | {
        "blanks": rng.choice([0, 5]),
        "prompt": some(rng.randint(0, 20)),
        "output": some(rng.choice([0, 1, 2, 25])),
    }


def expected_logits(logits, row):
    logits, output = list(logits.numpy()), row["output"]
    for allowed in (row[name] for name in ("mask", "allowed") if name in row):
        logits = [logit if token in allowed else np.float32(-inf) for token, logit in enumerate(logits)]
    for *start, last in row.get("banned", []):
        if len(start) <= len(output) and output[len(output) - len(start) :] == start:
            logits[last] = np.float32(-inf)
    stops = row.get("stops", [])
    if any(logit > -inf for token, logit in enumerate(logits) if token not in stops):
        logits = [np.float32(-inf) if token in stops else logit for token, logit in enumerate(logits)]
    for token, amount in row.get("biases", {}).items():
        logits[token] += amount
    for token in {*row["prompt"], *output}:
        penalty = row.get("repetition", 1)
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    for token in set(output):
        logits[token] -= np.float32(output.count(token)) * row.get("frequency", 0)
        logits[token] -= row.get("presence", 0)
    return torch.tensor(logits)


def lay_out(rows, device):
    """Row `n` of the options is row `2 * n` of the logits, and the `n`-th from the end of the table."""
    table, lists, masks = np.zeros(len(rows), ROW_OPTIONS), [7], []
    token_ids = torch.full((len(rows), POSITIONS), 10**6, dtype=torch.int32)

    def as_mask(allowed):
        bits = sum(1 << token for token in allowed)
        return np.frombuffer(bits.to_bytes(4 * mask_words(VOCABULARY), "little"), np.int32)

    for number, (fields, row) in enumerate(zip(table, rows, strict=True)):
        fields["logits_row"], fields["row"], fields["prompt_start"] = (
            2 * number,
            len(rows) - 1 - number,
            row["blanks"],
        )
        fields["output_start"] = row["blanks"] + len(row["prompt"])
        fields["length"] = fields["output_start"] + len(row["output"])
        token_ids[fields["row"], fields["prompt_start"] : fields["length"]] = torch.tensor(
            row["prompt"] + row["output"]
        )
        fields["mask"] = len(masks) if "mask" in row else ABSENT
        masks += [as_mask(row["mask"])] if "mask" in row else []
        fields["allowed"] = len(lists) if "allowed" in row else ABSENT
        lists += as_mask(row.get("allowed", ())).tolist()
        banned, stops, biases = row.get("banned", []), row.get("stops", []), row.get("biases", {})
        fields["banned"], fields["banned_count"], fields["banned_length"] = len(lists), len(banned), 4
        lists += [([ABSENT] * 4 + tokens)[place - 4] for place in range(4) for tokens in banned]
        fields["stops"], fields["stops_count"] = len(lists), len(stops)
        lists += stops
        fields["biases"], fields["biases_count"] = len(lists), len(biases)
        lists += [*biases, *np.array([*biases.values()], np.float32).view(np.int32).tolist()]
        for name, off in ("repetition", 1), ("frequency", 0), ("presence", 0):
            fields[name] = row.get(name, off)
    masks = np.array(masks, np.int32).reshape(-1, mask_words(VOCABULARY))
    return LogitOptions(
        table, masks, token_ids.to(device), torch.tensor(lists, dtype=torch.int32, device=device)
    )


def assert_follows_the_rules(kernels, rows):
    before = 3 * torch.randn(2 * len(rows), VOCABULARY, generator=torch.Generator().manual_seed(0))
    logits, expected = before.to(kernels.device, copy=True), before.clone()
    expected[::2] = torch.stack([expected_logits(*pair) for pair in zip(before[::2], rows, strict=True)])
    kernels.process_logits(logits, lay_out(rows, kernels.device))
    torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=0)
    return expected[::2]


def test_random_options_change_their_own_rows_to_the_bit(kernels):
    rng = random.Random(0)
    assert_follows_the_rules(
        kernels, [random_row(rng) for _ in range(40 if kernels.name == "triton" else 400)]
    )


def test_a_ban_on_stops_gives_way_only_if_nothing_else_is_allowed(kernels):
    base = {"blanks": 0, "prompt": [1], "output": [], "stops": [3, 40]}
    rows = [base | {"allowed": allowed} for allowed in ({3, 40}, {3, 74}, {40, 2})]
    rows[2]["banned"] = [[2]]
    left = assert_follows_the_rules(kernels, rows).isfinite()
    assert [row.nonzero().flatten().tolist() for row in left] == [[3, 40], [74], [40]]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[
            ("logits_row", 2),
            ("row", -1),
            ("length", POSITIONS + 1),
            ("prompt_start", 0),
            ("mask", 1),
            ("allowed", 99),
        ],
        *[("banned_count", 99), ("banned_length", 1), ("stops", -1), ("biases_count", 2)],
    ],
)
def test_the_cpu_refuses_to_reach_outside_its_tensors(field, value):
    row = {"blanks": 1, "prompt": [1], "output": [2], "banned": [[5]], "biases": {4: 1.0}, "repetition": 2}
    options = lay_out([row], "cpu")
    options.rows[field] = value
    with pytest.raises(IndexError, match="does not exist"):
        load_kernels("cpu", torch.device("cpu"), torch.float32).process_logits(
            torch.zeros(2, VOCABULARY), options
        )
