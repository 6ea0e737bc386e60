"""Small random checkpoints for testing logic, and one real model."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from tailrace_engine.checkpoint.files import resolve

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
WHISPER = "openai/whisper-tiny"


def reference_cache():
    """The hub cache for reference models, which reuses the bytes that Tailrace has downloaded.

    Its snapshots are separate, because in a shared snapshot a reference would supply the files that Tailrace
    fails to fetch.
    """
    from huggingface_hub import constants

    cache = Path(constants.HF_HOME, "references")
    for blob in Path(constants.HF_HUB_CACHE).glob("models--*/blobs/*"):
        link = cache / blob.relative_to(constants.HF_HUB_CACHE)
        if not blob.suffix:  # An unfinished download has a suffix.
            with suppress(OSError):  # If no link can be made, the reference downloads its own copy.
                link.parent.mkdir(parents=True, exist_ok=True)
                link.hardlink_to(blob.resolve())
    return str(cache)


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
        "initializer_range": 0.15,  # With weights this large, every token depends on its whole context.
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings | config)
    model = getattr(transformers, auto).from_config(config)
    with torch.no_grad():
        # Norms start at one, and biases and some routers at zero, which would hide a term that is left out.
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and (tensor.ndim == 1 or tensor.min() == tensor.max()):
                tensor.add_(0.1 * torch.randn_like(tensor))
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

    return resolve(REAL_MODEL).folder


def save_random_adapter(model, folder, seed=0, **options):
    """Save a random LoRA adapter made by PEFT, and return PEFT's model. `options` go to `LoraConfig`."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    torch.manual_seed(seed)
    settings = {"target_modules": "all-linear", "init_lora_weights": False} | options
    adapted = get_peft_model(base, LoraConfig(**settings))
    adapted.save_pretrained(str(folder))
    return adapted.eval()


@pytest.fixture(scope="session")
def real_whisper():

    return resolve(WHISPER).folder


@pytest.fixture(scope="session")
def random_whisper(real_whisper, tmp_path_factory):
    """The real tokenizer with small random weights and large-v3's 128 mel bins. The model never emits EOS."""
    import torch
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    folder = tmp_path_factory.mktemp("random-whisper")
    sizes = {"d_model": 32, "num_mel_bins": 128, "max_target_positions": 40, "init_std": 0.3}
    for side, layers, heads in ("encoder", 1, 1), ("decoder", 2, 2):
        sizes |= {f"{side}_layers": layers, f"{side}_attention_heads": heads, f"{side}_ffn_dim": 48}
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(WhisperConfig(**sizes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    for name in "tokenizer.json", "tokenizer_config.json", "generation_config.json":
        shutil.copy(Path(real_whisper, name), folder)
    return str(folder)
