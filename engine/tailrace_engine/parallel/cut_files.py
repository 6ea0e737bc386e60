"""A checkpoint as one tensor-parallel rank sees it: that of a model with fewer heads, columns and words."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from tailrace.errors import TailraceError
from tailrace_engine.models.decoder_config import DecoderConfig
from tailrace_engine.models.tensor_reader import StoredTensor
from tailrace_engine.models.weight_files import WeightFiles
from tailrace_engine.parallel.split import Share
from tailrace_kernels.interface import Fp8Matrix


class _Cut(NamedTuple):
    kind: str  # what is shared out
    of_inputs: bool  # or else of the module's outputs


_CUTS = {  # by a pattern for the module's name
    "q_proj|attn.c_attn": _Cut("queries", of_inputs=False),
    "k_proj|v_proj": _Cut("keys", of_inputs=False),
    "o_proj|attn.c_proj": _Cut("queries", of_inputs=True),
    "gate_proj|up_proj|mlp.c_fc": _Cut("inner", of_inputs=False),
    "down_proj|mlp.c_proj": _Cut("inner", of_inputs=True),
    "embed_tokens|wte|lm_head": _Cut("words", of_inputs=False),
}


class CutFiles(WeightFiles):
    """`config` describes the narrower model. Only this rank's shard of a tensor is read."""

    def __init__(self, folder: Path, whole: DecoderConfig, share: Share) -> None:
        super().__init__(folder)
        self._share = share
        self._sizes = {  # how many units there are, and the size of each
            "queries": (whole.num_attention_heads, whole.head_size),
            "keys": (whole.kv_heads, whole.head_size),
            "inner": (whole.intermediate_size, 1),
            "words": (whole.vocab_size, 1),
        }
        self.config = replace(
            whole,
            head_dim=whole.head_size,
            num_attention_heads=len(share.of(whole.num_attention_heads)),
            num_key_value_heads=len(share.of(whole.kv_heads)),
            intermediate_size=len(share.of(whole.intermediate_size)),
            vocab_size=len(share.of(whole.vocab_size)),
        )

    def _cut_of(self, name: str) -> _Cut | None:
        cuts = (cut for modules, cut in _CUTS.items() if re.search(rf"\b({modules})\.\w+$", name))
        return next(cuts, None) if self._share.parts > 1 else None

    def _take_stored(self, name: str, shape: tuple[int, ...]) -> Tensor | Fp8Matrix:
        taken, cut = super()._take_stored(name, shape), self._cut_of(name)
        # The parts' outputs are summed, so only one may add the bias.
        if cut and cut.of_inputs and len(shape) == 1 and self._share.part:
            assert isinstance(taken, Tensor)
            return torch.zeros_like(taken)
        return taken

    def _find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (cut := self._cut_of(name)) is None or (cut.of_inputs and len(shape) == 1):
            return super()._find(name, shape)
        is_transposed = ".c_" in name and len(shape) == 2  # as GPT-2 stores its matrices
        dimension = int(cut.of_inputs != is_transposed)
        units, unit = self._sizes[cut.kind]
        own = self._share.of(units)
        stacked = shape[dimension] // (len(own) * unit)  # GPT-2's queries, keys and values are one matrix
        whole = super()._find(name, (*shape[:dimension], stacked * units * unit, *shape[dimension + 1 :]))
        kept = [range((n * units + own.start) * unit, (n * units + own.stop) * unit) for n in range(stacked)]
        return dataclasses.replace(whole, dimension=dimension, kept=kept)

    def _with_scales(self, name: str, stored: StoredTensor, values: Tensor) -> Fp8Matrix:
        whole = super()._with_scales(name, stored, values)
        if stored.kept is None:
            return whole
        if stored.dimension == 0:
            scales = torch.cat([whole.scales[run.start : run.stop] for run in stored.kept])
            return dataclasses.replace(whole, scales=scales)
        inputs, start, count = stored.whole_shape[1], stored.kept[0].start, values.shape[1]
        for group in whole.group, whole.input_group or inputs:
            if group < inputs and (start % group or count % group):
                raise TailraceError(
                    f"--tensor-parallel {self._share.parts} would cut the {inputs} inputs of {name} inside "
                    f"a group of {group} that share an FP8 scale: use fewer parts, or --pipeline-parallel"
                )
        scales = whole.scales[:, start // whole.group : -(-(start + count) // whole.group)].contiguous()
        input_group = whole.input_group and min(whole.input_group, count)
        return Fp8Matrix(values, scales, min(whole.group, count), input_group, whole.input_scale)
