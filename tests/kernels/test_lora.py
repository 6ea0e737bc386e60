"""Each back end's LoRA terms, against float64."""

import numpy as np
import pytest
import torch

from tailrace_kernels import load_kernels
from tailrace_kernels.lora import LoraGroup, LoraLimits
from tests.support.interpreter import DEVICE, multiply_in_order, quiet_interpreter

pytestmark = quiet_interpreter
TOKENS, INPUTS, COLUMNS = 40, 139, (150, 7, 64)
LIMITS = LoraLimits(inputs=(INPUTS, INPUTS), columns=(COLUMNS, COLUMNS), adapters=3, rank=19, tokens=TOKENS)


def load(name):
    return load_kernels(name, DEVICE if name == "triton" else torch.device("cpu"), torch.float32, 2)


def make_group(kernels, tokens, ranks):
    """Product 1 has a term of each rank, and product 0 none. Also returns their sum as one matrix."""
    terms, pieces, dense = np.zeros((2, 3, 4), np.int64), [], []
    for place, (rank, columns) in enumerate(zip(ranks, COLUMNS, strict=True)):
        down, up = torch.randn(rank, INPUTS) / 8, torch.randn(rank, columns)
        terms[1, place] = sum(map(len, pieces)), rank, sum(COLUMNS[:place]), columns
        pieces += down.ravel(), up.ravel()
        dense.append(down.double().T @ up.double())
    return LoraGroup(torch.cat(pieces).to(kernels.device), terms, tokens), torch.cat(dense, dim=1)


@pytest.mark.parametrize("name", ["cpu", "reference", "triton"])
def test_each_token_gets_its_own_adapters_terms_whatever_its_neighbours(name, monkeypatch):
    multiply_in_order(monkeypatch)
    torch.manual_seed(0)
    kernels, order = load(name), torch.randperm(TOKENS).numpy()
    x, before = torch.randn(TOKENS, INPUTS), torch.randn(TOKENS, sum(COLUMNS))
    x[order[-1]] = torch.nan  # This token has no adapter.
    expected, groups = before.double(), []
    for tokens, ranks in (order[:19], (16, 1, 19)), (order[19:21], (0, 6, 0)), (order[21:28], (3, 0, 8)):
        group, dense = make_group(kernels, tokens, ranks)
        expected[tokens] += x[tokens].double() @ dense
        groups.append(group)

    lora = kernels.lora(LIMITS)

    def added(groups, product):
        out = before.to(kernels.device, copy=True)
        lora.assign(groups)
        lora.add(out, x.to(kernels.device), product)
        return out.cpu()

    together = added(groups, 1)
    torch.testing.assert_close(together.double(), expected, rtol=1e-5, atol=2e-5)
    assert torch.equal(added(groups, 0), before)
    for token in order[[0, 5, 18]] if name != "reference" else ():
        assert torch.equal(added([groups[0]._replace(tokens=token[None])], 1)[token], together[token])


@pytest.mark.parametrize(
    ("rows", "inputs", "width"), [(3, INPUTS, 221), (4, INPUTS + 1, 221), (4, INPUTS, 220)]
)
def test_the_cpu_refuses_to_reach_outside_its_tensors(rows, inputs, width):
    kernels = load("cpu")
    lora = kernels.lora(LIMITS)
    lora.assign([make_group(kernels, np.arange(4), (2, 2, 2))[0]])
    with pytest.raises(ValueError, match="do not fit"):
        lora.add(torch.zeros(rows, width), torch.zeros(rows, inputs), 1)


@pytest.mark.parametrize(("adapters", "rank"), [(4, 2), (1, 20)])
def test_triton_refuses_adapters_that_its_tables_cannot_hold(adapters, rank):
    kernels = load("triton")
    groups = [make_group(kernels, np.array([token]), (2, rank, 2))[0] for token in range(adapters)]
    with pytest.raises(ValueError, match="3 adapters of rank 19 at most"):
        kernels.lora(LIMITS).assign(groups)
