"""A decoder's weights, and the names that each family stores them under."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.errors import TailraceError
from tailrace_engine.models.decoder_config import DecoderConfig
from tailrace_engine.models.weight_files import WeightFiles
from tailrace_kernels.interface import HeadNorms, Kernels, LayerNorm, PackedWeight

_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")  # that old checkpoints store


Norm = Tensor | LayerNorm  # a tensor is the weight of an RMS norm


class Projection(NamedTuple):
    weight: PackedWeight
    bias: Tensor | None
    inputs: int
    parts: dict[str, int]  # the checkpoint's modules that are stacked in it, and the outputs of each


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Projection
    head_norms: HeadNorms | None
    window: int
    attention_out: Projection
    mlp_norm: Norm
    mlp_in: Projection
    mlp_out: Projection


class DecoderWeights:
    """Reads the names of Llama, Mistral and Qwen. Each call takes its tensors out of `files`."""

    usual_prefix, table, last_norm = "model.", "embed_tokens.weight", "norm"

    def __init__(
        self, config: DecoderConfig, files: WeightFiles, kernels: Kernels, prefix: str | None = None
    ) -> None:
        self._config, self._files, self._kernels = config, files, kernels
        if prefix is None:
            prefix = "" if self.table in files.unread else self.usual_prefix
        self._prefix = prefix

    def embeddings(self, generates: bool) -> tuple[PackedWeight, PackedWeight | None]:
        """The input's and the output's. Tied ones may be stored under either name, or both."""
        files, pack = self._files, self._kernels.pack
        names = [self._prefix + self.table, "lm_head.weight"]
        shape = self._config.vocab_size, self._config.hidden_size
        if self._config.tie_word_embeddings and generates:
            stored = [files.take(name, *shape) for name in [n for n in names if n in files.unread] or names]
            if len(stored) == 1 or torch.equal(*stored):
                return (pack(stored[0]),) * 2
            return pack(stored[0]), pack(stored[1])
        embedding = pack(files.take(names[0], *shape))
        # Embedding models are often saved bare, with the config of the language model that they came from.
        if not generates or not (self._prefix or names[1] in files.unread):
            files.unread.pop(names[1], None)
            return embedding, None
        return embedding, files.pack(self._kernels, shape[1], {"lm_head": shape[0]})

    def positions(self) -> PackedWeight | None:
        """Learned position embeddings."""
        return None

    def layer(self, number: int) -> Layer:
        config, at = self._config, f"{self._prefix}layers.{number}"
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size

        def stack(module: str, inputs: int, biased: bool, **outputs: int) -> Callable[[], Projection]:
            parts = {f"{at}.{module}.{name}": count for name, count in outputs.items()}
            return self._stack(parts, inputs, biased)

        head_norms = None
        if config.model_type == "qwen3":
            head_norms = HeadNorms(
                self._vector(f"{at}.self_attn.q_norm.weight", config.head_size),
                self._vector(f"{at}.self_attn.k_norm.weight", config.head_size),
                config.norm_epsilon,
            )
        qwen2 = config.model_type == "qwen2"
        qkv_bias, out_bias = config.attention_bias or qwen2, config.attention_bias and not qwen2
        attention_norm = self._norm(f"{at}.input_layernorm")
        mlp_norm = self._norm(f"{at}.post_attention_layernorm")
        # The later matrices are read while the earlier are packed, so at most one layer waits in memory.
        reads = [
            stack("self_attn", hidden, qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
            stack("self_attn", queries, out_bias, o_proj=hidden),
            stack("mlp", hidden, config.mlp_bias, gate_proj=inner, up_proj=inner),
            stack("mlp", inner, config.mlp_bias, down_proj=hidden),
        ]
        qkv, attention_out, mlp_in, mlp_out = (reads.pop(0)() for _ in range(len(reads)))
        window = config.window(number)
        return Layer(attention_norm, qkv, head_norms, window, attention_out, mlp_norm, mlp_in, mlp_out)

    def final_norm(self) -> Norm:
        return self._norm(self._prefix + self.last_norm)

    def _norm(self, name: str) -> Norm:
        return self._vector(f"{name}.weight", self._config.hidden_size)

    def _stack(self, parts: dict[str, int], inputs: int, biased: bool) -> Callable[[], Projection]:
        pack = self._files.read_ahead(self._kernels, inputs, parts)

        def finish() -> Projection:
            weight = pack()
            biases = [self._vector(f"{name}.bias", outputs) for name, outputs in parts.items() if biased]
            return Projection(weight, torch.cat(biases) if biased else None, inputs, parts)

        return finish

    def _vector(self, name: str, size: int) -> Tensor:
        return self._files.vector(self._kernels, name, size)


class Gpt2Weights(DecoderWeights):
    usual_prefix, table, last_norm = "transformer.", "wte.weight", "ln_f"

    def positions(self) -> PackedWeight:
        shape = self._config.max_position_embeddings, self._config.hidden_size
        return self._kernels.pack(self._files.take(f"{self._prefix}wpe.weight", *shape))

    def layer(self, number: int) -> Layer:
        at, hidden = f"{self._prefix}h.{number}", self._config.hidden_size
        queries = self._config.num_attention_heads * self._config.head_size
        return Layer(
            attention_norm=self._norm(f"{at}.ln_1"),
            qkv=self._transposed(f"{at}.attn.c_attn", hidden, 3 * queries),
            head_norms=None,
            window=0,
            attention_out=self._transposed(f"{at}.attn.c_proj", queries, hidden),
            mlp_norm=self._norm(f"{at}.ln_2"),
            mlp_in=self._transposed(f"{at}.mlp.c_fc", hidden, self._config.intermediate_size),
            mlp_out=self._transposed(f"{at}.mlp.c_proj", self._config.intermediate_size, hidden),
        )

    def _norm(self, name: str) -> Norm:
        return self._files.layer_norm(
            self._kernels, name, self._config.hidden_size, self._config.norm_epsilon
        )

    def _transposed(self, name: str, inputs: int, outputs: int) -> Projection:
        weight = self._kernels.pack(self._files.take(f"{name}.weight", inputs, outputs).T.contiguous())
        return Projection(weight, self._vector(f"{name}.bias", outputs), inputs, {name: outputs})


def refuse_unused(files: WeightFiles) -> None:
    if unused := sorted(name for name in files.unread if not name.endswith(_BUFFERS)):
        raise TailraceError(
            f"the checkpoint has {len(unused)} tensors that the model in its config.json does not use, "
            f"such as {unused[0]!r}, so its output would be wrong"
        )
