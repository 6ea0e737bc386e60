"""Each kind of head in plain torch, over transformers' target, with no cache and none of Tailrace's code."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from tests.support import qwen_vl


def rms_norm(x, weight, epsilon):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


class Reference:
    """With `image_inputs` the target is a Qwen vision model, whose M-RoPE `positions` are `[3, tokens]`."""

    def __init__(self, target, image_inputs=None):
        load = qwen_vl.reference_model if image_inputs else AutoModelForCausalLM.from_pretrained
        self.target, self.image_inputs, self.positions = (
            load(target).requires_grad_(False),
            image_inputs,
            None,
        )
        self.embeddings = self.target.get_input_embeddings().weight

    def logits(self, token_ids, drafts):
        """`[drafts, vocabulary]`: the logits that each draft comes from, given the drafts before it."""
        states, following, rows = self.target_states(torch.tensor([token_ids[:-1]])), token_ids[1:], []
        for draft in drafts:
            logits, output = self.head(self.embeddings[following], states)
            rows.append(logits[-1])
            states, following = torch.cat([states, output[-1:]]), [*following, draft]
            if self.image_inputs:
                self.positions = torch.cat([self.positions, self.positions[:, -1:] + 1], dim=1)
        return torch.stack(rows)

    def target_states(self, token_ids):
        if not self.image_inputs:
            return self.target.model(token_ids).last_hidden_state[0]
        body, kinds = self.target.model, (token_ids == qwen_vl.IMAGE_ID).int()
        inputs = self.image_inputs | {"input_ids": token_ids, "mm_token_type_ids": kinds}
        positions, _ = body.get_rope_index(token_ids, kinds, image_grid_thw=inputs["image_grid_thw"])
        self.positions = positions[:, 0]
        return body(**inputs, position_ids=positions).last_hidden_state[0]


class Mtp(Reference):
    """Its block and its last norm are a transformers model of one layer, which is saved in `scratch`."""

    def __init__(self, target, scratch, image_inputs=None):
        super().__init__(target, image_inputs)
        stored = load_file(Path(target, "model.safetensors"))
        tensors = {name.replace(".language_model", ""): tensor for name, tensor in stored.items()}
        settings = json.loads(Path(target, "config.json").read_text())
        settings = settings.get("text_config", settings)
        if settings["model_type"] == "deepseek_v3":
            block = f"model.layers.{settings['num_hidden_layers']}."
            names = [f"{block}{name}.weight" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
            changes, centre = {"first_k_dense_replace": 0}, 0
            del tensors[f"{block}embed_tokens.weight"], tensors[f"{block}shared_head.head.weight"]
        else:
            block, parts = "mtp.layers.0.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
            names = [f"mtp.{name}.weight" for name in parts]
            changes, centre = {"layer_types": ["full_attention"]}, 1
        embedding_norm, state_norm, self.projection, last_norm = map(tensors.pop, names)
        self.norms, self.epsilon = (centre + embedding_norm, centre + state_norm), settings["rms_norm_eps"]
        one = {name.replace(block, "model.layers.0."): t for name, t in tensors.items() if block in name}
        one |= {name: tensors[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
        scratch.mkdir()
        save_file(one | {"model.norm.weight": last_norm}, scratch / "model.safetensors", {"format": "pt"})
        (scratch / "config.json").write_text(json.dumps(settings | changes | {"num_hidden_layers": 1}))
        self.block = AutoModelForCausalLM.from_pretrained(scratch).requires_grad_(False)

    def head(self, embeddings, states):
        normalized = [
            rms_norm(x, w, self.epsilon) for x, w in zip((embeddings, states), self.norms, strict=True)
        ]
        x = torch.cat(normalized, dim=-1) @ self.projection.T
        positions = self.positions[:, None] if self.image_inputs else None
        output = self.block.model(inputs_embeds=x[None], position_ids=positions).last_hidden_state[0]
        return self.target.lm_head(output), output


class Eagle3(Reference):
    """It reads the inputs of the target's `layers`, or else the final states."""

    def __init__(self, target, head, layers, image_inputs=None):
        super().__init__(target, image_inputs)
        pickled = Path(head, "pytorch_model.bin")
        tensors = torch.load(pickled) if pickled.exists() else load_file(Path(head, "model.safetensors"))
        self.tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
        settings = json.loads(Path(head, "config.json").read_text())
        self.settings, self.layers = settings | settings.get("transformer_layer_config", {}), layers
        self.embeddings = self.tensors.get("embed_tokens.weight", self.embeddings)
        if layers:  # transformers gives the last layer's output after the final norm.
            self.target.model.norm = torch.nn.Identity()

    def target_states(self, token_ids):
        if not self.layers:
            return super().target_states(token_ids)
        inputs = self.target.model(token_ids, output_hidden_states=True).hidden_states
        states = [inputs[layer][0] for layer in self.layers]
        if self.settings.get("fc_norm"):
            states = [self.norm(x, f"fc_norm.{number}") for number, x in enumerate(states)]
        x = torch.cat(states, dim=-1)
        return self.linear(self.norm(x, "input_norm") if self.settings.get("norm_before_fc") else x, "fc")

    def head(self, embeddings, states):
        normalized = self.norm(states, "layers.0.hidden_norm")
        x = normalized if self.settings.get("norm_before_residual") else states
        for number in range(self.settings["num_hidden_layers"]):
            at = f"layers.{number}"
            inputs = self.norm(x if number else embeddings, f"{at}.input_layernorm")
            x = x + self.attention(inputs if number else torch.cat([inputs, normalized], dim=-1), number)
            inputs = self.norm(x, f"{at}.post_attention_layernorm")
            gate, up = (self.linear(inputs, f"{at}.mlp.{name}_proj") for name in ("gate", "up"))
            x = x + self.linear(functional.silu(gate) * up, f"{at}.mlp.down_proj")
        final = self.norm(x, "norm")
        logits = final @ self.tensors.get("lm_head.weight", self.target.lm_head.weight).T
        if "t2d" in self.tensors:
            reduced, logits = logits, torch.full((len(x), len(self.tensors["t2d"])), -torch.inf)
            logits[:, self.tensors["t2d"]] = reduced
        return logits, final if self.settings.get("norm_output") else x

    def attention(self, x, number):
        at, size, positions = f"layers.{number}.self_attn", self.settings["head_dim"], torch.arange(len(x))
        q, k, v = (self.linear(x, f"{at}.{n}_proj").view(len(x), -1, size).transpose(0, 1) for n in "qkv")
        if self.settings["model_type"] == "qwen3":
            q, k = self.norm(q, f"{at}.q_norm"), self.norm(k, f"{at}.k_norm")
        k, v = (each.repeat_interleave(len(q) // len(k), dim=0) for each in (self.rotate(k), v))
        distance = positions[:, None] - positions
        hidden = distance < 0
        if self.settings.get("layer_types", [""] * 9)[number] == "sliding_attention":
            hidden |= distance >= self.settings["sliding_window"]
        scores = (self.rotate(q) @ k.mT / size**0.5).masked_fill(hidden, -torch.inf)
        return self.linear((scores.softmax(-1) @ v).transpose(0, 1).flatten(1), f"{at}.o_proj")

    def rotate(self, x):
        half = int(x.shape[-1] * self.settings.get("partial_rotary_factor", 1)) // 2
        positions = torch.arange(x.shape[1])[:, None]
        if self.image_inputs:
            sections = torch.tensor(self.settings["rope_scaling"]["mrope_section"])
            positions = self.positions.repeat_interleave(sections, dim=0).T
        angles = positions / self.settings["rope_theta"] ** (torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], dim=-1)

    def norm(self, x, name):
        return rms_norm(x, self.tensors[f"{name}.weight"], self.settings["rms_norm_eps"])

    def linear(self, x, name):
        return functional.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))
