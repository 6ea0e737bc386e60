"""Targets that read a checkpoint's settings. No weights are read."""

from tailrace.wire.messages import Sampling
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.checkpoint.quantization.config import read_quantization
from tailrace_engine.messages import SamplingParams
from tailrace_engine.models.llama import LlamaConfig
from tailrace_engine.seq2seq.generation_config import read_generation_config
from tailrace_engine.speculation.heads.eagle3 import Eagle3Config
from tests.fuzz.mutations import as_json, spoil, spoil_bytes
from tests.support.quantized_checkpoints import FORMATS
from tests.support.seq2seq import SUMMARIZING

FP8_CACHE = {"type": "float", "num_bits": 8}
QUANTIZATIONS = [
    *(format.config for format in FORMATS.values()),
    FORMATS["w4a16"].config | {"ignore": ["lm_head", "re:.*gate$"], "kv_cache_scheme": FP8_CACHE},
    FORMATS["w8a8"].config | {"sparsity_config": {"format": "dense"}},
    {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"}},
    {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"a": {"quant_algo": "FP8"}},
        "kv_cache_scheme": FP8_CACHE,
    },
    {"quant_method": "awq", "w_bit": 4, "q_group_size": 128, "backend": "autoawq"},
]
SEPARATE_FILES = ["quantize_config.json", "quant_config.json", "hf_quant_config.json"]
LLAMA = {"model_type": "llama", "vocab_size": 384, "hidden_size": 64, "num_hidden_layers": 8}
LAYER = LLAMA | {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
YARN = {"rope_type": "yarn", "original_max_position_embeddings": 64, "beta_fast": 32}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3], "mrope_interleaved": True}
HEADS = [
    LAYER | {"draft_vocab_size": 100, "rope_scaling": YARN, "max_position_embeddings": 128},
    LAYER | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 5], "use_aux_hidden_state": True}},
    LAYER | {"rope_parameters": MROPE, "layer_types": ["sliding_attention"], "sliding_window": 8},
    {"transformer_layer_config": LAYER, "eagle_aux_hidden_state_layer_ids": [2, 4], "target_hidden_size": 64},
]
GENERATION_CONFIGS = [
    SUMMARIZING | {"decoder_start_token_id": 2, "bad_words_ids": [[5, 6]], "suppress_tokens": [7]},
    {"do_sample": True, "top_k": 5, "repetition_penalty": 1.2, "forced_eos_token_id": [2, 3]},
    {"encoder_no_repeat_ngram_size": 2, "typical_p": 0.5, "guidance_scale": 1},
    {"max_new_tokens": 9, "min_new_tokens": 2, "num_beams": 2, "early_stopping": "never"},
]


class _Files:
    """An input is the bytes of each file that exists."""

    def __init__(self, folder):
        self._folder = folder / "checkpoint"
        self._folder.mkdir(exist_ok=True)

    def make(self, generator, number):
        files = {name: as_json(value) for name, value in self._settings(generator).items()}
        *_, name = files
        return files | ({name: spoil_bytes(generator, files[name])} if generator.random() < 0.15 else {})

    def feed(self, files):
        for path in list(self._folder.iterdir()):
            path.unlink()
        for name, data in files.items():
            (self._folder / name).write_bytes(data)
        self._read(Checkpoint("fuzzed", "", str(self._folder)))


class QuantizationConfigs(_Files):
    def _settings(self, generator):
        inline, name = (
            {"quantization_config": spoil(generator, QUANTIZATIONS)},
            generator.choice(SEPARATE_FILES),
        )
        return generator.choice(
            [
                {"config.json": inline},
                {"config.json": {"text_config": inline}},
                {"config.json": inline, name: spoil(generator, QUANTIZATIONS)},
                {name: inline["quantization_config"]},
            ]
        )

    def _read(self, checkpoint):
        read_quantization(self._folder)


class EagleConfigs(_Files):
    def _settings(self, generator):
        return {"config.json": spoil(generator, HEADS)}

    def _read(self, checkpoint):
        Eagle3Config.of(checkpoint.read_json("config.json")).fitted_to(LlamaConfig.read(LLAMA)).window(0)


class GenerationConfigs(_Files):
    def _settings(self, generator):
        model, settings = {"model_type": "bart", "vocab_size": 384}, spoil(generator, GENERATION_CONFIGS)
        return {"config.json": model, "generation_config.json": settings}

    def _read(self, checkpoint):
        config = read_generation_config(checkpoint)
        sampling = config.fill_in(Sampling(), source_length=10, room=100)
        params = config.add_rules(SamplingParams(max_tokens=sampling.max_tokens), Sampling(), [5, 6, 7])
        assert 0 <= params.min_tokens <= params.max_tokens <= 100
        assert all(0 <= token_id < 384 for token_id in config.decoder_prompt(sampling))
