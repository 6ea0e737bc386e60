"""The parts, most valuable first, and their checks in the order that they start."""

from typing import NamedTuple

from benchmarks.architectures import ARCHITECTURES

Check = tuple[str, *tuple[str, ...]]
"""A function of this package as `module:name`, then its arguments."""


class Part(NamedTuple):
    checks: dict[str, Check]
    parallel: bool = False  # its checks are small and untimed, so several may share the GPU


_MAIN: dict[str, Check] = {
    "main/answers": ("main_job:answers",),
    "main/resume": ("main_job:resume",),
    "main/throughput/0.6b": ("throughput:beside_transformers", "0.6b"),
    "main/throughput/8b": ("throughput:beside_transformers", "8b"),
}
_KERNELS: dict[str, Check] = {
    "kernels/same-bits/attention": ("kernel_invariance:attention",),
    "kernels/same-bits/attention-deterministic": ("kernel_invariance:attention", "deterministic"),
    **{
        f"kernels/same-bits/{kind}/{matrix}": ("kernel_invariance:product", matrix, kind)
        for kind in ("deterministic", "fp8")
        for matrix in ("qkv", "out", "gate-and-up", "down", "uneven")
    },
    "kernels/same-bits/deterministic/logits": ("kernel_invariance:product", "logits", "deterministic"),
    "kernels/attention/bfloat16": ("kernel_checks:attention", "bfloat16"),
    "kernels/attention/float16": ("kernel_checks:attention", "float16"),
    "kernels/attention/fp8": ("kernel_checks:attention", "bfloat16", "fp8_kv"),
    "kernels/attention/latent": ("kernel_checks:latent",),
    "kernels/products": ("kernel_checks:products",),
    "kernels/fp8-products": ("kernel_checks:fp8_products",),
    **{
        f"kernels/packed/{name}": ("packed_checks:products", name)
        for name in ("awq", "gptq", "mxfp4", "nvfp4", "int8-by-group", "fp8-by-row", "groups-of-7")
    },
    **{
        f"kernels/packed-experts/{name}": ("packed_checks:experts", name)
        for name in ("awq", "gptq", "mxfp4", "nvfp4", "fp8-by-block")
    },
    "kernels/sampling": ("kernel_checks:sampling",),
    "kernels/sampled-frequencies": ("kernel_checks:sampled_frequencies",),
    "kernels/logprobs": ("kernel_checks:logprobs",),
    "kernels/large-cache": ("kernel_checks:large_cache",),
    "kernels/rotary": ("kernel_checks:rotary",),
    "kernels/store": ("kernel_checks:head_norms_and_plain_store",),
    "kernels/norm": ("kernel_checks:norm",),
    "kernels/activation": ("kernel_checks:activation",),
    "kernels/blocks": ("kernel_checks:blocks",),
}
_SPEED: dict[str, Check] = {
    "speed/deterministic": ("engine_speed:deterministic_cost", "8b"),
    "speed/decode-step/8b": ("engine_speed:decode_step", "8b"),
    "speed/decode-attention": ("attention_speed:decode",),
    "speed/long-context-attention": ("attention_speed:long_context",),
    "speed/prefill-attention": ("attention_speed:prefill",),
    "speed/sampling": ("kernel_speed:sampling",),
    "speed/penalties-and-masks": ("engine_speed:penalties_and_masks", "0.6b"),
    "speed/graphs": ("engine_speed:graphs_against_eager", "0.6b"),
    "speed/products": ("kernel_speed:products",),
    "speed/packed-experts": ("packed_checks:experts_speed",),
    "speed/weight-loading": ("engine_speed:weight_loading", "8b"),
    "speed/decode-step/0.6b": ("engine_speed:decode_step", "0.6b"),
    "speed/decode-step/transformers-path": ("engine_speed:decode_step", "granite"),
}
_MODELS: dict[str, Check] = {
    **{
        f"models/{family}": ("model_checks:decoder", family)
        for family in ("llama", "mistral", "qwen2", "qwen3", "gpt2")
    },
    "models/lora": ("model_checks:lora",),
    "models/fp8/dynamic": ("model_checks:fp8_checkpoint", "dynamic"),
    "models/fp8/block": ("model_checks:fp8_checkpoint", "block"),
    "models/fp8-kv": ("model_checks:fp8_kv",),
    "models/float16": ("model_checks:decoder", "qwen3", "float16"),
    "models/transformers-path/gemma2": ("model_checks:decoder", "gemma2"),
    "models/transformers-path/granite": ("model_checks:decoder", "granite"),
    "models/embed": ("encoder_checks:embed",),
    "models/rerank": ("encoder_checks:rerank",),
    "models/token-classify": ("encoder_checks:token_classify",),
    "models/t5": ("seq2seq_checks:seq2seq", "t5"),
    "models/bart": ("seq2seq_checks:seq2seq", "bart"),
    "models/whisper": ("media_checks:whisper",),
    "models/smolvlm": ("media_checks:smolvlm",),
    "models/gemma3-images": ("media_checks:gemma3",),
    **{f"models/{name}": ("qwen_vl_checks:images", name) for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_5")},
    "models/prompt-embeds": ("model_checks:prompt_embeds",),
}
_FEATURES: dict[str, Check] = {
    "features/invariance": ("engine_checks:invariance", "0.6b"),
    "features/graphs": ("engine_checks:graphs_against_eager", "0.6b"),
    "features/no-stalls": ("engine_checks:no_stalls",),
    "features/penalties": ("option_checks:penalties",),
    "features/grammars": ("option_checks:grammars",),
    "features/beams": ("option_checks:beams",),
    "features/draft-model": ("engine_checks:speculation", "draft model"),
    "features/eagle3-head": ("head_checks:eagle3",),
    "features/mtp-layer": ("head_checks:mtp",),
    "features/ngram-speculation": ("engine_checks:speculation", "n-grams"),
    "features/kv-sharing": ("engine_checks:kv_sharing",),
    "features/staging": ("engine_checks:staging",),
    "features/collectives": ("rank_checks:collectives",),
}
_LARGE: dict[str, Check] = {
    "large/transformers": ("model_checks:decoder", "8b"),
    "large/memory": ("engine_checks:memory", "8b"),
    "large/invariance": ("engine_checks:invariance", "8b"),
    "large/graphs": ("engine_checks:graphs_against_eager", "8b"),
}
_FAMILIES: dict[str, Check] = {f"families/{name}": ("family_checks:accuracy", name) for name in ARCHITECTURES}
_FAMILY_BITS: dict[str, Check] = {
    f"family-bits/{name}": ("family_checks:same_bits", name) for name in ARCHITECTURES
}
_LAYER_SPEED: dict[str, Check] = {
    "layer-speed/experts": ("layer_speed:experts",),
    "layer-speed/recurrent": ("layer_speed:recurrent",),
    "layer-speed/latent-attention": ("layer_speed:latent_attention",),
}

PARTS = {
    "main": Part(_MAIN),
    "kernels": Part(_KERNELS, parallel=True),  # It compiles, on many cores, what the next part times.
    "speed": Part(_SPEED),
    "models": Part(_MODELS, parallel=True),
    "features": Part(_FEATURES, parallel=True),
    "large": Part(_LARGE),
    "families": Part(_FAMILIES, parallel=True),
    "family-bits": Part(_FAMILY_BITS, parallel=True),
    "layer-speed": Part(_LAYER_SPEED),
}
