"""Launches the kernels that serve a request's own options, for `triton_builds` to compile."""

from unittest import mock

import numpy as np
import torch

from tailrace_kernels.interface import SamplingBatch
from tailrace_kernels.logit_options import ROW_OPTIONS, LogitOptions
from tailrace_kernels.lora import LoraLimits


def run_request_options(kernels, shape, sequences, tokens, misalignment):
    def empty(*size, dtype=kernels.dtype):
        return torch.empty(size, dtype=dtype, device="meta")

    def column(dtype):
        return empty(sequences + misalignment, dtype=dtype)[misalignment:]

    hidden, columns = empty(tokens, shape.hidden), ((shape.hidden,),) * 2
    limits = LoraLimits((shape.hidden,) * 2, columns, adapters=sequences, rank=8 * sequences, tokens=tokens)
    kernels.lora(limits).add(hidden, hidden, misalignment)

    logits = empty(sequences + misalignment, shape.vocabulary, dtype=torch.float32)
    token_ids, masks = empty(sequences, 64 + misalignment, dtype=torch.int32), np.zeros((misalignment, 9))
    options = LogitOptions(
        np.zeros(sequences, ROW_OPTIONS), masks, token_ids, empty(tokens, dtype=torch.int32)
    )
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
        kernels.process_logits(logits, options)
    logits = logits[misalignment:]
    floats, integers, seeds = map(column, (torch.float32, torch.int32, torch.int64))
    kernels.sample(logits, SamplingBatch(floats, floats, integers, floats, seeds, integers, all_greedy=False))
    kernels.top_logprobs(logits, integers, sequences % 17)
