"""Small random checkpoints for testing logic, and one real model."""

import json
from pathlib import Path

import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, END_OF_TURN = 0, 1, 2
VOCABULARY = 384

CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ speaker | default('assistant') }}:{% endif %}"
)
TRAINING_TEXT = [
    "The quick brown fox jumps over the lazy dog, and then the dog runs after the fox into the forest.",
    "Paris is the capital of France. Water flows through the mill and leaves by the tailrace.",
    'user: hello there assistant: {"name": "value", "items": [1, 2, 3]} naïve café 日本語 🙂🙂',
]


def reference_cache():
    """Where references download to. In the product's cache they would supply files that it fails to fetch."""
    from huggingface_hub import constants

    return str(Path(constants.HF_HOME, "references"))


def save_tokenizer(folder):
    """Byte-level BPE that adds a BOS, so random tokens give broken UTF-8 as well as words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TRAINING_TEXT, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = CHAT_TEMPLATE
    wrapped.save_pretrained(folder)


def save_random_llama(folder, **options):
    return save_random_decoder(folder, "llama", **options)


def save_random_decoder(
    folder, model_type, *, auto="AutoModelForCausalLM", dtype=None, max_shard_size=None, seed=0, **config
):
    import torch
    import transformers

    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,  # wide enough that every token depends on its whole context
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings | config)
    model = getattr(transformers, auto).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide their misuse
                parameter.add_(0.1 * torch.randn_like(parameter))
    sharding = {"max_shard_size": max_shard_size} if max_shard_size else {}
    model.to(dtype or torch.float32).save_pretrained(folder, **sharding)
    save_tokenizer(folder)
    generation = {"bos_token_id": BOS, "eos_token_id": [EOS, END_OF_TURN]}
    Path(folder, "generation_config.json").write_text(json.dumps(generation))
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return str(save_random_llama(tmp_path_factory.mktemp("tiny-llama")))


@pytest.fixture(scope="session")
def real_model():
    from tailrace_engine.checkpoint import resolve

    return resolve(REAL_MODEL).folder
