"""Writes checkpoints with random weights, and tokenizers of any size, as transformers saves them."""

import copy
import itertools
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.pytorch_utils import Conv1D

END = "<|endoftext|>"
_LETTERS = string.ascii_lowercase + string.digits + 'Ġ"{}:,'  # byte-level BPE writes a space as Ġ


def save_random_model(device: torch.device, folder: Path, auto: str, settings: dict[str, Any]) -> None:
    """Save bfloat16 weights that keep activations at their size, so that logits have a spread of about 1."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))  # It changes nested dicts.
    with torch.device("meta"):
        model = getattr(transformers, auto).from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device).requires_grad_(False).tie_weights()
    _draw_matrices(model)
    model.initialize_weights()
    for name, vector in model.state_dict().items():
        if name.endswith(".A_log"):  # transformers starts a recurrent state fading within one token.
            vector.uniform_(-5, -3)
        elif name.endswith(".dt_bias"):
            vector.uniform_(-1, 1)
        elif vector.ndim == 1 and vector.is_floating_point():
            # Norms start at one and biases at zero, which would hide their misuse.
            vector.add_(torch.randn_like(vector), alpha=0.1)
    for module in model.modules():
        # Gemma 4 leaves the scaling of scores to its key norm, without which rounding would steer attention.
        if getattr(module, "scaling", None) == 1 and getattr(module, "k_norm", None) is not None:
            module.k_norm.weight.mul_(module.head_dim**-0.5)
        elif hasattr(module, "has_relative_attention_bias"):  # T5 leaves it to its queries' weights.
            module.q.weight.mul_(module.key_value_proj_dim**-0.5)
    model.save_pretrained(folder, max_shard_size="4GB")


def _draw_matrices(model: Any) -> None:
    """Each is drawn once, and marked so that transformers initializes only the vectors."""
    routes = any(_holds_experts(module) for module in model.modules())
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight.ndim < 2 or getattr(weight, "_is_hf_initialized", False):
                continue
            if isinstance(module, Conv1D):
                inputs = len(weight)
            elif _holds_experts(module) and weight.ndim == 3:
                inputs = weight.shape[1 if module.is_transposed else 2]
            elif routes and module is model.get_input_embeddings() and not model.config.tie_word_embeddings:
                # Attention's average would drown a small embedding, and send a whole prompt to a few experts.
                inputs = 1
            else:
                inputs = weight[0].numel()
            weight.normal_(std=inputs**-0.5)
            weight._is_hf_initialized = True


def _holds_experts(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def make_tokenizer(size: int, special: Sequence[str] = (END,), **options: Any) -> Any:
    """Byte-level BPE of exactly `size` tokens: the bytes, then every short word, then the `special` ones."""
    words = ("".join(word) for length in (2, 3, 4) for word in itertools.product(_LETTERS, repeat=length))
    merged = list(itertools.islice(words, size - 256 - len(special)))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *merged]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    kind: Any = transformers.PreTrainedTokenizerFast
    return kind(tokenizer_object=tokenizer, eos_token=END, **options)
