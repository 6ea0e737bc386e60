"""Draft heads with random weights, at real widths."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.gpu_check.accuracy import assert_same
from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.checkpoints import cached
from benchmarks.gpu_check.engine_checks import mixed_requests, repeating_request
from benchmarks.gpu_check.family_checks import Family
from benchmarks.gpu_check.subjects import Subject, core_of, generate
from benchmarks.toy_task import Eagle3Head


def eagle3(bench: Bench) -> Iterator[Figures]:
    subject = Subject(bench, "qwen3")
    layers = sorted({1, subject.settings["num_hidden_layers"]})
    head = cached(bench, "eagle3", subject.settings, lambda to: Eagle3Head(subject.settings, layers).save(to))
    yield from _same_bits_and_drafts(bench, subject, draft_model=str(head))


def mtp(bench: Bench) -> Iterator[Figures]:
    subject = _WithMtp(bench, "qwen3.5-35b-a3b")
    try:
        yield from _same_bits_and_drafts(bench, subject, mtp_speculation=True)
    finally:
        shutil.rmtree(subject.folder)


class _WithMtp(Family):
    """Its MTP block is a copy of its attention layer."""

    suffix = "-mtp"

    def _write(self, folder: Path) -> None:
        super()._write(folder)
        tensors, hidden = load_file(folder / "model.safetensors"), self.settings["hidden_size"]
        layer = f"model.layers.{self.settings['layer_types'].index('full_attention')}."
        own = {name.replace(layer, "layers.0."): t for name, t in tensors.items() if name.startswith(layer)}
        own["fc.weight"] = torch.randn(hidden, 2 * hidden) * hidden**-0.5
        for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
            own[f"{name}.weight"] = 0.1 * torch.randn(hidden)
        tensors |= {f"mtp.{name}": tensor for name, tensor in own.items()}
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def _same_bits_and_drafts(bench: Bench, subject: Subject, **head: Any) -> Iterator[Figures]:
    """The output is that of no head, and a request's drafts fare alike with graphs and without."""
    requests = [*mixed_requests(bench, subject), repeating_request()]
    plain = generate(subject.engine(deterministic=True, ngram_speculation=False), requests)
    options = head | {"deterministic": True, "speculation_backoff": False, "speculative_tokens": 3}
    counts = []
    for graphs in False, True:
        engine = subject.engine(**options, cuda_graphs=graphs, run_ahead=False)
        generate(engine, requests[-1:])
        load = core_of(engine).load()
        counts.append((load.accepted_tokens, load.drafted_tokens))
        for source in "a prefill", "the prefix cache":
            assert_same(generate(engine, requests), plain, f"with a head, after {source}")
        del engine
    yield {"accepted": load.accepted_tokens, "drafted": load.drafted_tokens}
    assert 0 < load.accepted_tokens < load.drafted_tokens, "drafts must be both accepted and rejected"
    assert counts[0] == counts[1], f"graphs changed how many drafts were accepted and made: {counts}"
