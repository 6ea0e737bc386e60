"""Launches the kernels that serve a request's own options, for `triton_builds` to compile."""

import numpy as np
import torch

from tailrace_kernels.interface import SamplingBatch
from tailrace_kernels.low_rank import LowRankGroup


def run_request_options(kernels, shape, sequences, tokens, misalignment):
    def empty(*size, dtype=kernels.dtype):
        return torch.empty(size, dtype=dtype, device="meta")

    def column(dtype):
        return empty(sequences + misalignment, dtype=dtype)[misalignment:]

    hidden, terms = empty(tokens, shape.hidden), np.array([[[0, 8 * sequences, 0, shape.hidden]]])
    kernels.low_rank([LowRankGroup(empty(1), terms, np.arange(tokens))])(hidden, hidden, 0)
    logits = empty(sequences + misalignment, shape.vocabulary, dtype=torch.float32)[misalignment:]
    floats, integers, seeds = map(column, (torch.float32, torch.int32, torch.int64))
    kernels.sample(logits, SamplingBatch(floats, floats, integers, floats, seeds, integers, all_greedy=False))
    kernels.top_logprobs(logits, integers, sequences % 17)
