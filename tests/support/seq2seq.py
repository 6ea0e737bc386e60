"""Small random T5 and BART checkpoints, and transformers as their reference."""

import json
from pathlib import Path

import numpy as np

from tailrace import Request, Sampling
from tests.support.checkpoints import BOS, END_OF_TURN, EOS, VOCABULARY, save_tokenizer

FLAN = "google/flan-t5-small"
START = END_OF_TURN
_T5 = {"d_model": 64, "d_kv": 16, "num_heads": 3, "d_ff": 96, "num_layers": 3, "num_decoder_layers": 2}
_T5 |= {"relative_attention_num_buckets": 16, "relative_attention_max_distance": 20}
_BART = {"d_model": 64, "max_position_embeddings": 200, "scale_embedding": True}
for _side, _layers, _heads in ("encoder", 2, 2), ("decoder", 3, 4):
    _BART |= {
        f"{_side}_layers": _layers,
        f"{_side}_attention_heads": _heads,
        f"{_side}_ffn_dim": 48 * _layers,
    }
KINDS = {
    "t5": ("t5", _T5),
    "flan": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", _T5),
    "bart": ("bart", _BART),
}
# These are bart-large-cnn's settings, at a smaller length.
SUMMARIZING = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3}
SUMMARIZING |= {"min_length": 8, "max_length": 24, "forced_bos_token_id": BOS, "forced_eos_token_id": EOS}


def save_seq2seq(folder, kind, generation=(), **settings):
    """EOS is likely enough that outputs and beams end at many lengths. The tokenizer has no chat template."""
    import torch
    import transformers

    model_type, sizes = KINDS[kind]
    tokens = {"decoder_start_token_id": START, "eos_token_id": EOS, "pad_token_id": BOS}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=VOCABULARY, **tokens, **sizes | settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        if kind in ("flan", "mt5"):
            model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
        for name, tensor in model.state_dict().items():
            is_scale = "norm" in name and name.endswith("weight")
            tensor.normal_(float(is_scale), 1.0 if "relative" in name else 0.15)
        model.lm_head.weight[EOS] *= 3
    model.save_pretrained(folder)
    save_tokenizer(folder)
    Path(folder, "chat_template.jinja").unlink()
    Path(folder, "generation_config.json").write_text(json.dumps(tokens | dict(generation)))
    return str(folder)


def load_reference(name, **options):
    import torch
    from transformers import AutoModelForSeq2SeqLM

    return AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32, **options).requires_grad_(False)


def sources(*lengths):
    return [np.random.default_rng(length).integers(3, VOCABULARY, length).tolist() for length in lengths]


def request_for(source, **sampling):
    """Unlike `ask`, this sets no temperature, and so leaves every choice to the model's config."""
    prompt = {"prompt": source} if isinstance(source, str) else {"prompt_token_ids": source}
    return Request(**prompt, sampling=Sampling(**sampling))


def generated(reference, source, **options):
    """The tokens of each sequence that `generate` returns, without the start token or padding."""
    import torch

    ids, end = torch.tensor([source]), reference.generation_config.eos_token_id
    rows = reference.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, 1:].tolist()
    return [row[: row.index(end) + 1] if end in row else row for row in rows]


def reference_logprobs(reference, source, output):
    """`[len(output), vocabulary]`, from one pass with no cache."""
    import torch

    before = [reference.generation_config.decoder_start_token_id, *output[:-1]]
    inputs = torch.tensor([source], device=reference.device), torch.tensor([before], device=reference.device)
    return reference(input_ids=inputs[0], decoder_input_ids=inputs[1]).logits[0].float().log_softmax(-1).cpu()
