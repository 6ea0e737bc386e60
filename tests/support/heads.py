"""Random draft heads, under the tensor names and in the configs that published ones have."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def _text_settings(folder):
    settings = json.loads(Path(folder, "config.json").read_text())
    return settings.get("text_config") or settings


def _random(generator, *shape, centre=0.0):
    spread = 0.3 if len(shape) == 1 else 0.15
    return centre + spread * torch.randn(*shape, generator=generator)


def add_mtp(folder):
    """Give a saved Qwen3.5, Qwen3-Next or DeepSeek-V3 an MTP layer, with or without a vision tower.

    transformers saves none, so its block is one of the model's own, with each tensor's values shuffled.
    """
    path, settings = Path(folder, "model.safetensors"), _text_settings(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    generator, hidden = torch.Generator().manual_seed(1), settings["hidden_size"]
    if settings["model_type"] == "deepseek_v3":
        number = settings["num_hidden_layers"] - 1
        prefix = block = f"model.layers.{number + 1}."
        norms, projection, centre = ("enorm", "hnorm", "shared_head.norm"), "eh_proj", 1.0
        added = {
            f"{prefix}embed_tokens.weight": tensors["model.embed_tokens.weight"].clone(),
            f"{prefix}shared_head.head.weight": tensors["lm_head.weight"].clone(),
        }
    else:
        number = settings["layer_types"].index("full_attention")
        prefix, block, added = "mtp.", "mtp.layers.0.", {}
        norms, projection, centre = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), "fc", 0.0
    for name, tensor in sorted(tensors.items()):
        if rest := name.partition(f".layers.{number}.")[2]:
            order = torch.randperm(tensor.numel(), generator=generator)
            added[block + rest] = tensor.flatten()[order].view(tensor.shape)
    added |= {f"{prefix}{name}.weight": _random(generator, hidden, centre=centre) for name in norms}
    added[f"{prefix}{projection}.weight"] = _random(generator, hidden, 2 * hidden)
    save_file(tensors | added, path, {"format": "pt"})
    return folder


def save_eagle3(
    target,
    folder,
    *,
    speculators=False,
    pickled=False,
    embeddings=False,
    draft_tokens=None,
    lm_head=True,
    states=3,
    layer=None,
    **options,
):
    """A head for `target`. `layer` changes its Llama config, and `options` are the settings beside that.

    `draft_tokens` is its reduced vocabulary, and `states` is how many of the target's it reads.
    """
    given, generator = _text_settings(target), torch.Generator().manual_seed(2)
    vocabulary, target_hidden = given["vocab_size"], given["hidden_size"]
    layer = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": target_hidden,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "max_position_embeddings": 16,  # Published heads also state less than they serve.
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
    } | (layer or {})
    hidden, inner, size = layer["hidden_size"], layer["intermediate_size"], layer["head_dim"]
    width, kv_width = layer["num_attention_heads"] * size, layer["num_key_value_heads"] * size
    draft_size = len(draft_tokens) if draft_tokens else vocabulary
    shapes = {"norm": [hidden]}
    for number in range(layer["num_hidden_layers"]):
        inputs = hidden if number else 2 * hidden
        own = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
        own |= {"self_attn.q_proj": [width, inputs], "self_attn.o_proj": [hidden, width]}
        own |= {f"self_attn.{name}_proj": [kv_width, inputs] for name in "kv"}
        own |= {f"self_attn.{name}_norm": [size] for name in "qk" if layer["model_type"] == "qwen3"}
        own |= {f"mlp.{name}_proj": [inner, hidden] for name in ("gate", "up")}
        own |= {"mlp.down_proj": [hidden, inner]} | ({} if number else {"hidden_norm": [hidden]})
        at = f"layers.{number}" if speculators else "midlayer"
        shapes |= {f"{at}.{name}": shape for name, shape in own.items()}
    shapes |= {"fc": [hidden, states * target_hidden]} if states else {}
    shapes |= {"input_norm": [states * target_hidden]} if options.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{number}": [target_hidden] for number in range(states) if options.get("fc_norm")}
    shapes |= {"embed_tokens": [vocabulary, hidden]} if embeddings else {}
    shapes |= {"lm_head": [draft_size, hidden]} if lm_head else {}
    tensors = {
        f"{name}.weight": _random(generator, *shape, centre=float(len(shape) == 1))
        for name, shape in shapes.items()
    }
    if layer.get("attention_bias"):
        biased = [name for name in shapes if "self_attn" in name and name.endswith("_proj")]
        tensors |= {f"{name}.bias": _random(generator, shapes[name][0]) for name in biased}
    if draft_tokens:
        tensors["d2t"] = torch.tensor(draft_tokens) - torch.arange(draft_size)
        tensors["t2d"] = torch.isin(torch.arange(vocabulary), torch.tensor(draft_tokens))

    settings = layer | {"architectures": ["LlamaForCausalLM" if pickled else "LlamaForCausalLMEagle3"]}
    if speculators:
        settings = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        settings |= {"transformer_layer_config": layer, "target_hidden_size": None}
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(settings | {"draft_vocab_size": draft_size} | options))
    if pickled:
        torch.save(tensors, Path(folder, "pytorch_model.bin"))
    else:
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return str(folder)


def save_tiny_eagle3(target, folder, **options):
    """For a target of two layers, which lacks the layers that a head reads by default."""
    return save_eagle3(target, folder, states=2, eagle_aux_hidden_state_layer_ids=[1, 2], **options)
