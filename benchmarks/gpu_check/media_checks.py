"""Whisper, SmolVLM and Gemma 3, from samples and from the bytes of a file, against transformers."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch
import transformers
from PIL import Image
from torch import Tensor

from benchmarks.gpu_check.accuracy import against_transformers
from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.checkpoints import cached, load_reference
from benchmarks.gpu_check.subjects import generate, start_engine
from benchmarks.random_weights import END, make_tokenizer, save_random_model
from tailrace import Request, Sampling, Transcription

_RATE = 16_000
_START, _UNTIMED = "<|startoftranscript|>", "<|notimestamps|>"
_WHISPER_TOKENS = [END, _START, "<|en|>", "<|translate|>", "<|transcribe|>", "<|startofprev|>", _UNTIMED]
_TIMESTAMPS = 1501
_IMAGE_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
_IMAGE_TOKENS += [f"<row_{row}_col_{column}>" for row in "12" for column in "12"]
_GEMMA_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %} assistant:{% endif %}"
)


def _sampling(bench: Bench, seed: int, **options: Any) -> Sampling:
    new_tokens = bench.size(40, tiny=5)
    return Sampling(temperature=1, seed=seed, max_tokens=new_tokens, ignore_eos=True, logprobs=2, **options)


def whisper(bench: Bench) -> Figures:
    """A model with whisper-small's widths. The second clip is resampled, and has timestamps."""
    folder, generator = _whisper_folder(bench), np.random.default_rng(0)
    requests = []
    for number, (seconds, rate) in enumerate([(29, _RATE), (3, 44_100)]):
        loudness = np.repeat(generator.uniform(0.02, 0.6, 10 * seconds) ** 3, rate // 10)
        noise = loudness * generator.uniform(-1, 1, len(loudness))
        options = Transcription(language="en", timestamps=bool(number))
        requests.append(
            Request(
                audio=(noise.astype(np.float32), rate),
                transcription=options,
                sampling=_sampling(bench, number),
            )
        )
    results = generate(start_engine(bench, folder), requests)

    model = load_reference(bench, folder, "AutoModelForSpeechSeq2Seq")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    extract = transformers.WhisperFeatureExtractor()  # type: ignore[no-untyped-call]

    def logits(request: Request, tokens: list[int]) -> Tensor:
        samples, rate = request.audio
        samples = samples if rate == _RATE else soxr.resample(samples, rate, _RATE)
        features = extract(samples, sampling_rate=_RATE, return_tensors="pt").input_features
        timed = request.transcription and request.transcription.timestamps
        prompt = tokenizer.encode(f"{_START}<|en|><|transcribe|>{'' if timed else _UNTIMED}")
        token_ids = torch.tensor([prompt + tokens[:-1]], device=model.device)
        rows: Tensor = model(features.to(model.device, model.dtype), decoder_input_ids=token_ids).logits
        return rows[0, -len(tokens) :]

    return against_transformers(model, requests, results, logits)


def _whisper_folder(bench: Bench) -> Path:
    vocabulary, hidden, heads, layers = bench.size((51865, 768, 12, 4), tiny=(1800, 32, 2, 1))
    end = vocabulary - _TIMESTAMPS - len(_WHISPER_TOKENS)
    settings: dict[str, Any] = {"model_type": "whisper", "vocab_size": vocabulary, "d_model": hidden}
    settings |= {f"{name}_token_id": end for name in ("pad", "bos", "eos")}
    settings |= {"decoder_start_token_id": end + 1, "begin_suppress_tokens": None, "is_multilingual": True}
    for side in "encoder", "decoder":
        settings |= {
            f"{side}_layers": layers,
            f"{side}_attention_heads": heads,
            f"{side}_ffn_dim": 4 * hidden,
        }

    def write(folder: Path) -> None:
        save_random_model(bench.device, folder, "AutoModelForSpeechSeq2Seq", settings)
        make_tokenizer(vocabulary - _TIMESTAMPS, _WHISPER_TOKENS).save_pretrained(folder)

    return cached(bench, "whisper", settings, write)


def smolvlm(bench: Bench) -> Figures:
    """A model with SmolVLM-256M's widths. The images are cut into different numbers of tiles."""
    folder = _smolvlm_folder(bench)
    processor = _processor(bench, transformers.AutoTokenizer.from_pretrained(folder))
    return _images_agree(bench, folder, processor, processor.image_token_id)


def gemma3(bench: Bench) -> Figures:
    """A model with Gemma 3 4B's widths, and a window and steps that are shorter than an image."""
    folder = _gemma3_folder(bench)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor, step = _gemma3_processor(bench, tokenizer), bench.size(200, tiny=3)
    return _images_agree(bench, folder, processor, tokenizer.image_token_id, max_step_tokens=step)


def _images_agree(bench: Bench, folder: Path, processor: Any, image_token_id: int, **options: Any) -> Figures:
    generator, requests = np.random.default_rng(0), []
    banned = {image_token_id: -100.0}  # In an output, transformers would take it for an image.
    for seed, sizes in enumerate([[(300, 400)], [(90, 20), (64, 64)]]):
        parts: list[dict[str, Any]] = [{"type": "text", "text": "what is this"}]
        for size in sizes:
            patches = Image.fromarray(generator.integers(0, 256, (4, 4, 3), np.uint8))
            patches.resize(size).save(file := io.BytesIO(), "PNG")
            parts.append({"type": "image", "image": file.getvalue()})
        requests.append(
            Request(
                messages=[{"role": "user", "content": parts}],
                sampling=_sampling(bench, seed, logit_bias=banned),
            )
        )
    results = generate(start_engine(bench, folder, **options), requests)

    model = load_reference(bench, folder, "AutoModelForImageTextToText")

    def logits(request: Request, tokens: list[int]) -> Tensor:
        assert request.messages is not None
        images = [Image.open(io.BytesIO(part["image"])) for part in request.messages[0]["content"][1:]]
        text = processor.apply_chat_template(request.messages, add_generation_prompt=True)
        inputs = processor(text=text, images=images, return_tensors="pt").to(model.device)
        token_ids = torch.cat([inputs.input_ids, inputs.input_ids.new_tensor([tokens[:-1]])], dim=1)
        given = {name: values for name, values in inputs.items() if name.startswith("pixel")}
        if "token_type_ids" in inputs:
            given["token_type_ids"] = (token_ids == image_token_id).long()
        rows: Tensor = model(input_ids=token_ids, **given, logits_to_keep=len(tokens)).logits
        return rows[0]

    return against_transformers(model, requests, results, logits)


def _processor(bench: Bench, tokenizer: Any) -> Any:
    """A processor that resizes with Pillow, as the engine does. The default would prefer torchvision."""
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    tile, tile_tokens = bench.size((512, 64), tiny=(64, 1))
    images = Idefics3ImageProcessorPil(size={"longest_edge": 2 * tile}, max_image_size={"longest_edge": tile})
    return transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=tile_tokens, chat_template=_TEMPLATE
    )


def _smolvlm_folder(bench: Bench) -> Path:
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    text_sizes = bench.size((576, 1536, 4, 9, 3, 49280), tiny=(32, 48, 1, 2, 1, 320))
    vision_sizes = bench.size((768, 3072, 4, 12, 512, 16), tiny=(32, 48, 1, 2, 64, 16))
    text: dict[str, Any] = dict(zip((*sizes, "num_key_value_heads", "vocab_size"), text_sizes, strict=True))
    vision = dict(zip((*sizes, "image_size", "patch_size"), vision_sizes, strict=True))
    tokenizer = make_tokenizer(text["vocab_size"], [END, *_IMAGE_TOKENS])
    text |= {"model_type": "llama", "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    settings = {"model_type": "idefics3", "text_config": text, "vision_config": vision, "scale_factor": 4}
    settings |= {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "pad_token_id": None}

    def write(folder: Path) -> None:
        save_random_model(bench.device, folder, "AutoModelForImageTextToText", settings)
        _processor(bench, tokenizer).save_pretrained(folder)

    return cached(bench, "smolvlm", settings, write)


def _gemma3_processor(bench: Bench, tokenizer: Any) -> Any:
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

    side, tokens = bench.size((896, 256), tiny=(56, 4))
    images = Gemma3ImageProcessorPil(size={"height": side, "width": side})
    template = _TEMPLATE.replace("<image>", _GEMMA_TOKENS["boi_token"])
    return transformers.Gemma3Processor(images, tokenizer, template, tokens)


def _gemma3_folder(bench: Bench) -> Path:
    sizes = "hidden_size", "intermediate_size", "num_attention_heads"
    text_sizes = bench.size((2560, 10240, 8, 4, 256, 32768, 200), tiny=(32, 48, 2, 1, 16, 320, 3))
    names = *sizes, "num_key_value_heads", "head_dim", "vocab_size", "sliding_window"
    text: dict[str, Any] = dict(zip(names, text_sizes, strict=True))
    vision_sizes = bench.size((1152, 4304, 16, 896), tiny=(32, 48, 2, 56))
    vision: dict[str, Any] = dict(zip((*sizes, "image_size"), vision_sizes, strict=True))
    vision |= {"num_hidden_layers": 2, "patch_size": 14, "vision_use_head": False}
    special = [END, *_GEMMA_TOKENS.values()]
    tokenizer = make_tokenizer(text["vocab_size"], special, extra_special_tokens=_GEMMA_TOKENS)
    text |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
    text |= {"eos_token_id": tokenizer.eos_token_id, "query_pre_attn_scalar": text["head_dim"]}
    processor = _gemma3_processor(bench, tokenizer)
    settings = {"model_type": "gemma3", "text_config": text, "vision_config": vision}
    settings |= {f"{name}_index": tokenizer.convert_tokens_to_ids(t) for name, t in _GEMMA_TOKENS.items()}
    settings["mm_tokens_per_image"] = processor.image_seq_length

    def write(folder: Path) -> None:
        save_random_model(bench.device, folder, "AutoModelForImageTextToText", settings)
        processor.save_pretrained(folder)

    return cached(bench, "gemma3-images", settings, write)
