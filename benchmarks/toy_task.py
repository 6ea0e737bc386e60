"""Trains a small Llama and its EAGLE-3 head on a toy task, in about two minutes of one core.

A text starts with a key, which names one of a few secret orders of all the symbols. It then walks along that
order, and sometimes skips a symbol. No symbol comes twice, so n-grams have nothing to copy, and a head needs
the model's hidden states to know the key.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama import modeling_llama as llama

from benchmarks.random_weights import make_tokenizer

KEYS, SYMBOLS, LENGTH = 4, 128, 64
_SKIP_CHANCE = 0.15
_BATCH, _FIRST_LAYERS = 4, 2
_TRAINED_DEPTH = 3  # A head also learns from its own output, as it will read that in deeper drafts.
SETTINGS: dict[str, Any] = {
    "vocab_size": 288,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 32,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4 * LENGTH,
    "bos_token_id": None,
    "eos_token_id": 287,
}


def texts(count: int) -> Tensor:
    """`[count, LENGTH]` token IDs, from torch's global generator."""
    orders = torch.rand(KEYS, SYMBOLS, generator=torch.Generator().manual_seed(0)).argsort()
    keys = torch.randint(KEYS, (count, 1))
    strides = 1 + (torch.rand(count, LENGTH - 1) < _SKIP_CHANCE)
    places = (torch.randint(SYMBOLS, (count, 1)) + strides.cumsum(1)) % SYMBOLS
    return torch.cat([SYMBOLS + keys, orders[keys, places]], dim=1)


class Eagle3Head(nn.Module):
    """A head in the original layout, which uses the model's embeddings and LM head."""

    def __init__(self, settings: dict[str, Any], layers: list[int]) -> None:
        super().__init__()
        self.layers = layers
        self.settings: dict[str, Any] = settings | {"num_hidden_layers": 1, "model_type": "llama"}
        config: Any = transformers.AutoConfig.for_model(**self.settings, attn_implementation="sdpa")
        hidden = config.hidden_size
        self.fc = nn.Linear(len(layers) * hidden, hidden, bias=False)
        self.midlayer: Any = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm, self.norm = (nn.RMSNorm(hidden, config.rms_norm_eps) for _ in range(2))
        for name in "q_proj", "k_proj", "v_proj":
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=False))
        self.rotary = llama.LlamaRotaryEmbedding(config)

    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        layer, angles = self.midlayer, self.rotary(states, torch.arange(states.shape[1])[None])
        both = torch.cat([layer.input_layernorm(embeddings), layer.hidden_norm(states)], dim=-1)
        x: Tensor = states + layer.self_attn(both, position_embeddings=angles, attention_mask=None)[0]
        return x + torch.as_tensor(layer.mlp(layer.post_attention_layernorm(x)))

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        save_file(self.state_dict(), folder / "model.safetensors")
        own = {"architectures": ["LlamaForCausalLMEagle3"], "eagle_aux_hidden_state_layer_ids": self.layers}
        (folder / "config.json").write_text(json.dumps(self.settings | own))


def train(folder: Path, steps: int) -> None:
    """Write `model` and `head` in the folder. The head trains for `steps`, and the model in proportion."""
    torch.manual_seed(0)
    model: Any = llama.LlamaForCausalLM(transformers.LlamaConfig(**SETTINGS))

    def model_loss() -> Any:
        batch = texts(_BATCH)
        return model(batch, labels=batch, use_cache=False).loss

    # To save time, the later layers start by adding nothing, and join only the last few steps.
    for layer in model.model.layers[_FIRST_LAYERS:]:
        nn.init.zeros_(layer.self_attn.o_proj.weight)
        nn.init.zeros_(layer.mlp.down_proj.weight)
    model.config.num_hidden_layers = _FIRST_LAYERS
    _minimize("first layers", model_loss, model.parameters(), 2 * steps, rate=1e-3)
    model.config.num_hidden_layers = count = SETTINGS["num_hidden_layers"]
    _minimize("whole model", model_loss, model.parameters(), steps // 20, rate=1e-4)
    model.requires_grad_(False).save_pretrained(folder / "model")
    make_tokenizer(SETTINGS["vocab_size"]).save_pretrained(folder / "model")

    head, lessons = Eagle3Head(SETTINGS, [2, count // 2, count - 3]), texts(max(_BATCH, steps // 2))
    taught = model(lessons, output_hidden_states=True, use_cache=False)
    inner = torch.cat([taught.hidden_states[layer] for layer in head.layers], dim=-1)

    def head_loss() -> Tensor:
        rows = torch.randint(len(lessons), (_BATCH,))
        states, losses = head.fc(inner[rows]), []
        for depth in range(1, 1 + _TRAINED_DEPTH):
            states = head(model.model.embed_tokens(lessons[rows, depth:]), states[:, :-1])
            logits, wanted = model.lm_head(head.norm(states)), taught.logits[rows, depth:].softmax(-1)
            losses.append(functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(0, 1)))
        return torch.stack(losses).mean()

    _minimize("head", head_loss, head.parameters(), steps, rate=2e-3)
    head.save(folder / "head")


def _minimize(
    name: str, loss_of_batch: Callable[[], Tensor], parameters: Iterable[Tensor], steps: int, rate: float
) -> None:
    optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 20, 1, 2 * (1 - step / steps))
        loss = loss_of_batch()
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % 50 == 0:
            print(f"training the {name}: step {step + 1} of {steps}, loss {loss.item():.2f}", flush=True)
