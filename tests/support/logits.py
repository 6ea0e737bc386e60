"""Logits and sampling filters that the tests of each back end share."""

import torch

FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "min_p": 0.05},
    {"temperature": 1.5, "top_k": 7},
    {"temperature": 1.0, "top_k": 1000},
    {"temperature": 0.9, "top_p": 0.8},
    {"temperature": 2.0, "min_p": 0.1, "top_k": 12, "top_p": 0.7},
]


def random_logits(rows, vocabulary=40):
    return 1.5 * torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0))
