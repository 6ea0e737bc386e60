"""A decoder that transformers defines, run over our paged cache and our matrix products."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.kv_cache import KVLayout, self_attention_spec
from tailrace_engine.models.model import Model
from tailrace_engine.models.transformers_backend.attention import IMPLEMENTATION, AttentionProbe, PagedStep
from tailrace_kernels.interface import Kernels


class TransformersDecoder(Model):
    """Raises ValueError for a `model` whose attention cannot be paged."""

    implementation = "transformers"
    capturable = False  # Some models read values on the host, for example to route to experts.
    takes_embeddings = True  # unless the check at start finds that its layers read token IDs too

    def __init__(self, model: Any, kernels: Kernels, context_limit: int) -> None:
        self.kernels, self._body, self._embedding = kernels, model.base_model, model.get_input_embeddings()
        self.generates = model.get_output_embeddings() is not None
        self._head = _without_body(model) if self.generates else None
        self.vocabulary_size = model.config.get_text_config().vocab_size
        self.hidden_size, self.context_limit = self._embedding.embedding_dim, context_limit

        model.set_attn_implementation(IMPLEMENTATION)
        probe, zero = AttentionProbe(context_limit), torch.zeros(1, dtype=torch.int32, device=kernels.device)
        if (width := self._run_body(zero, zero, probe).shape[1]) != self.hidden_size:
            raise ValueError(f"its embeddings have {self.hidden_size} values and its final states {width}")
        if not probe.kv_heads:
            raise ValueError("it does not use transformers' attention interface")
        if len(set(probe.kv_heads)) > 1:
            raise ValueError("its layers have different numbers of key and value heads")
        self._head_size, self._value_size, layout = probe.head_size, probe.value_size, KVLayout()
        specs = [
            self_attention_spec(probe.kv_heads[0], probe.head_size, window, probe.value_size)
            for window in probe.windows
        ]
        self._layer_caches = list(map(layout.declare, specs))
        self.kv_groups = layout.groups

    def forward(self, token_ids: Tensor, context: ForwardContext, wanted: Tensor) -> Tensor:
        layers = [
            (context.caches[group][index], context.batches[group]) for group, index in self._layer_caches
        ]
        step = PagedStep(self.kernels, layers, self._head_size, self._value_size)
        # Some models treat `inputs_embeds` unlike IDs, which would change the other requests in the step.
        with self._embedding.register_forward_hook(lambda _, __, x: context.with_embeddings(x[0])[None]):
            return self._run_body(token_ids, context.batches[0].positions, step).index_select(0, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._head is None:
            return hidden.new_zeros(len(hidden), self.vocabulary_size, dtype=torch.float32)
        logits: Tensor = self._head(inputs_embeds=hidden[None]).logits[0]
        return logits.float()

    def _run_body(self, token_ids: Tensor, positions: Tensor, paged: PagedStep | AttentionProbe) -> Tensor:
        token_ids = token_ids[None].long()
        hidden: Tensor = self._body(
            input_ids=token_ids,
            position_ids=positions[None].long(),
            attention_mask=torch.ones_like(token_ids),  # Without one, it finds sequence ends on the host.
            use_cache=False,
            paged=paged,
        )[0]
        return hidden[0].to(self.kernels.dtype)


def _without_body(model: Any) -> Any:
    """A copy that maps final states to logits. Many models scale or cap the output of their LM head."""
    head = copy.copy(model)
    head._modules = {
        name: _Skip() if part is model.base_model else part for name, part in head._modules.items()
    }
    return head


class _Skip(nn.Module):
    @property
    def decoder(self) -> "_Skip":
        """OPT calls `model.decoder`, where other models call `model`."""
        return self

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> "_FinalStates":
        return _FinalStates([inputs_embeds])


class _FinalStates(list[Tensor]):
    """Stands in for a base model's output. Every field but the final states is None."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None
