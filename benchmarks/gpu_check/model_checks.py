"""Each kind of decoder and of weights, against transformers or PEFT."""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.gpu_check.accuracy import against_transformers, decoder_logits
from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.checkpoints import cached
from benchmarks.gpu_check.subjects import Subject, generate, request, start_engine
from tailrace import Request, Result, Sampling
from tests.support.fp8 import E4M3, round_inputs
from tests.support.fp8_checkpoints import group_of, quantize

_FP8_BLOCK = 128
_ADAPTERS: dict[str, dict[str, Any]] = {
    "all": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    "some": {"r": 6, "lora_alpha": 6, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]},
}


def varied_requests(subject: Subject, lora: str | None = None, longest: int = 2500) -> list[Request]:
    """Greedy and sampled requests alternate. The longest prompt is prefilled in chunks, beside decodes."""
    prompts = subject.prompts(subject.bench.size([1, 15, 16, 100, 700, longest], tiny=[2, 40]))
    new_tokens = subject.bench.size(40, tiny=6)
    return [
        request(prompt, lora, max_tokens=new_tokens, logprobs=2, temperature=number % 2, seed=number)
        for number, prompt in enumerate(prompts)
    ]


def decoder(bench: Bench, shape: str, dtype: str = "bfloat16") -> Iterator[Figures]:
    subject = Subject(bench, shape)
    requests = varied_requests(subject)
    variants: dict[str, dict[str, Any]] = {"default": {}}
    if shape == "8b":
        variants["eager"] = {"cuda_graphs": False, "run_ahead": False}
    for name, options in variants.items():
        results = generate(subject.engine(dtype=dtype, **options), requests)
        yield {name: against_transformers(subject.reference(dtype), requests, results)}


def _on_triton(subject: Subject, folder: Path, **options: Any) -> tuple[list[Request], list[Result]]:
    """Only the Triton kernels compute in FP8, so the tiny mode interprets them, on one short request."""
    bench = subject.bench
    requests = bench.size(varied_requests(subject), tiny=[request([3, 4], max_tokens=2, logprobs=2)])
    options |= bench.size({}, tiny={"kernels": "triton", "max_seqs": 1, "cuda_graphs": False})
    return requests, generate(start_engine(bench, folder, **options), requests)


def fp8_kv(bench: Bench) -> Figures:
    """The reference rounds its keys and values to FP8 too."""
    from transformers import DynamicCache

    class Fp8Cache(DynamicCache):
        def update(self, keys: Tensor, values: Tensor, *rest: Any, **options: Any) -> Any:  # type: ignore[override]
            keys, values = (part.to(E4M3).to(part.dtype) for part in (keys, values))
            return super().update(keys, values, *rest, **options)

    subject = Subject(bench, "qwen3")
    requests, results = _on_triton(subject, subject.folder, kv_cache_dtype="fp8")
    model = subject.reference()

    def logits(request: Request, tokens: list[int]) -> Tensor:
        cache = Fp8Cache(config=model.config)
        return decoder_logits(model, request, tokens, cache=cache, use_cache=True)

    return against_transformers(model, requests, results, logits)


def fp8_checkpoint(bench: Bench, scheme: str) -> Figures:
    """The reference has the weights that the FP8 values stand for, and rounds its inputs as the GPU does."""
    subject, block = Subject(bench, "qwen3"), (_FP8_BLOCK, _FP8_BLOCK) if scheme == "block" else None
    folder = cached(bench, f"fp8-{scheme}", subject.settings, partial(_save_fp8, subject, scheme, block))
    requests, results = _on_triton(subject, folder)
    model, rounds = subject.reference(), bench.kernels().gpu.multiplies_fp8

    def product(weight: Tensor, x: Tensor) -> Tensor:
        inputs = round_inputs(x, _FP8_BLOCK if block else x.shape[-1]) if rounds else x.float()
        return (inputs @ weight.T).to(x.dtype)

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.forward = partial(product, _quantized(module.weight.cpu(), block)[2].to(bench.device))
    return against_transformers(model, requests, results)


def _quantized(weight: Tensor, block: tuple[int, int] | None) -> Any:
    """Without a `block`, each row has one scale."""
    return quantize(weight.float(), block or (1, weight.shape[1]))


def _save_fp8(subject: Subject, scheme: str, block: tuple[int, int] | None, folder: Path) -> None:
    shutil.copytree(subject.folder, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale"], _ = _quantized(tensors[name], block)
    (folder / "model.safetensors").unlink()  # the other tensors may be mapped from it
    save_file(tensors, folder / "model.safetensors")
    group = group_of(scheme, ["Linear"])
    group["weights"]["block_structure"] = block
    quantization = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"] = quantization | {"config_groups": {"group_0": group}}
    (folder / "config.json").write_text(json.dumps(settings))


def adapter_options(subject: Subject) -> dict[str, Any]:
    """The engine's options that serve two random adapters, which PEFT saved, as `all` and `some`."""

    def write(folder: Path) -> None:
        from peft import LoraConfig, get_peft_model

        for name, options in _ADAPTERS.items():
            adapted = get_peft_model(subject.reference(), LoraConfig(init_lora_weights=False, **options))
            adapted.save_pretrained(str(folder / name), save_embedding_layers=False)

    folder = cached(subject.bench, "adapters", [subject.settings, _ADAPTERS], write)
    return {"lora": tuple(f"{name}={folder / name}" for name in _ADAPTERS), "max_lora_rank": 16}


def lora(bench: Bench) -> Iterator[Figures]:
    """Requests with either adapter and with none share each step."""
    from peft import PeftModel

    subject = Subject(bench, "qwen3")
    options = adapter_options(subject)
    folders: dict[str | None, str] = {None: ""} | dict(item.split("=", 1) for item in options["lora"])
    requests = {name: varied_requests(subject, name) for name in folders}
    mixed = [each for alike in zip(*requests.values(), strict=True) for each in alike]
    results = generate(subject.engine(**options), mixed)
    for place, (name, folder) in enumerate(folders.items()):
        model = PeftModel.from_pretrained(subject.reference(), folder) if name else subject.reference()
        yield {name or "base": against_transformers(model, requests[name], results[place :: len(folders)])}


def prompt_embeds(bench: Bench) -> Figures:
    subject, generator = Subject(bench, "qwen3"), np.random.default_rng(0)
    hidden = subject.settings["hidden_size"]
    sampling = Sampling(temperature=0, max_tokens=bench.size(40, tiny=4), ignore_eos=True, logprobs=2)
    requests = [
        Request(prompt_embeds=generator.standard_normal((length, hidden), np.float32) / 16, sampling=sampling)
        for length in bench.size([1, 100, 1500], tiny=[1, 40])
    ]
    results, model = generate(subject.engine(), requests), subject.reference()

    def logits(request: Request, tokens: list[int]) -> Tensor:
        written = model.get_input_embeddings()(torch.tensor(tokens[:-1], device=model.device))
        embeds = torch.cat([torch.tensor(request.prompt_embeds).to(written), written])
        rows: Tensor = model(inputs_embeds=embeds[None], logits_to_keep=len(tokens)).logits
        return rows[0]

    return against_transformers(model, requests, results, logits)
