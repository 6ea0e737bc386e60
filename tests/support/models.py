"""Loads a model and runs its forward pass directly, with no scheduler."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tailrace_engine.kv_cache.specs import RecurrentSpec
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.kv_cache import allocate_caches
from tailrace_engine.models.registry import load_model
from tailrace_kernels import load_kernels
from tailrace_kernels.interface.recurrent import NO_STATE, StateBatch
from tests.support.checkpoints import VOCABULARY
from tests.support.ragged import PagedCache


def load(folder, backend="cpu", **options):
    return load_model(
        Path(folder), load_kernels(backend, torch.device("cpu"), torch.float32, **options), 1024
    )


def random_prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randint(VOCABULARY, (length,), generator=generator, dtype=torch.int32) for length in lengths
    ]


class Run:
    """Prompts in a cache full of NaN, with their blocks shuffled."""

    def __init__(self, model, prompts, seed=0):
        self.model, self.prompts = model, prompts
        width = -(-max(map(len, prompts)) // 16)
        table = torch.randperm(len(prompts) * width, generator=torch.Generator().manual_seed(seed))
        self.is_recurrent = [isinstance(group.spec, RecurrentSpec) for group in model.kv_groups]
        kernels, blocks = (
            model.kernels,
            [1 + len(prompts) if each else len(table) for each in self.is_recurrent],
        )
        self.caches = [kv.fill_(torch.nan) for kv in allocate_caches(kernels, model.kv_groups, blocks)]
        self.cache = PagedCache(self.caches[0][0], table.int().view(-1, width), list(range(len(prompts))), 16)

    def step(self, spans, wanted=None):
        token_ids = torch.cat([self.prompts[index][start:end] for index, start, end in spans])
        wanted = torch.tensor(range(len(token_ids)) if wanted is None else wanted, dtype=torch.int64)
        return self.model.logits(self.model.forward(token_ids, self.context(spans), wanted))

    def context(self, spans, **more):
        batch, states = self.cache.batch(spans), None
        if any(self.is_recurrent):  # Prompt `index` keeps its state in slot `1 + index`.
            sources = [1 + index if start else NO_STATE for index, start, _ in spans]
            targets = [
                (1 + index) * (at == end - 1) for index, start, end in spans for at in range(start, end)
            ]
            states = StateBatch(batch.query_starts, *map(batch.rows.new_tensor, (sources, targets)))
        return ForwardContext(self.caches, [batch] * len(self.caches), states, **more)

    def prefill(self):
        return self.step([(index, 0, len(prompt)) for index, prompt in enumerate(self.prompts)])

    def in_random_steps(self, rng):
        done, logits = [0] * len(self.prompts), [[] for _ in self.prompts]
        while waiting := [index for index, prompt in enumerate(self.prompts) if done[index] < len(prompt)]:
            spans = [
                (
                    index,
                    done[index],
                    min(len(self.prompts[index]), done[index] + rng.choice([1, 1, 2, 7, 33])),
                )
                for index in rng.sample(waiting, rng.randint(1, len(waiting)))
            ]
            parts = self.step(spans).split([end - start for _, start, end in spans])
            for (index, _, done[index]), part in zip(spans, parts, strict=True):
                logits[index].append(part)
        return torch.cat([part for parts in logits for part in parts])


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    path = folder / "model.safetensors"
    weights = load_file(path) | changes
    save_file(
        {name: w.clone() for name, w in weights.items() if w is not None}, folder / "edited", {"format": "pt"}
    )
    (folder / "edited").replace(path)
