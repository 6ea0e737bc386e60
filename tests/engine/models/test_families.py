"""Every family of decoder against transformers, on our own definition and on transformers'."""

import random
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import Request
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.models.registry import decoder_class, load_model
from tailrace_engine.models.transformers_backend.loading import load_from_transformers
from tailrace_engine.models.transformers_backend.model import TransformersDecoder
from tailrace_kernels import load_kernels
from tests.support.checkpoints import VOCABULARY, reference_cache, save_random_decoder
from tests.support.engines import Rig, ask
from tests.support.fp8_checkpoints import save_fp8
from tests.support.models import Run, edit_config, edit_weights, load, random_prompts

WINDOW = {"sliding_window": 21}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONG_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 1024,
    "short_factor": [1 + n / 4 for n in range(8)],
    "long_factor": [9.0] * 8,
}
LONG = {"max_position_embeddings": 4096, "rope_parameters": LONG_ROPE}
PHI3 = {"pad_token_id": 0, "original_max_position_embeddings": 1024}
GEMMA = MIXED | {"head_dim": 16}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

OURS = {
    "llama yarn": {"rope_parameters": YARN},
    "llama yarn tuned": {
        "rope_parameters": YARN | {"beta_fast": 8.0, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
    },
    "llama dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "llama longrope": LONG,
    "mistral": WINDOW,
    "mistral unwindowed": {"sliding_window": None},
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": MIXED | {"use_sliding_window": True, "head_dim": 24, "attention_bias": True},
    "gpt2": {},
    "gpt2 exact": {"activation_function": "gelu", "n_inner": 100, "tie_word_embeddings": False},
}
THEIRS = {
    "gemma": {"head_dim": 16},
    "gemma2": GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "cohere2": MIXED | {"dtype": torch.bfloat16},
    "granite_swa": MIXED,  # with attention sinks
    "phi": {},
    "phi3": PHI3 | WINDOW | LONG,
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.1},
    "phimoe": WINDOW | {"num_local_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": EXPERTS | {"head_dim": 16},  # with a shared expert
    "deepseek_v2": EXPERTS
    | {  # its values are narrower than its keys
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
        "num_key_value_heads": 4,
    },
    "gemma3n_text": GEMMA
    | {
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 0,
        "laurel_rank": 8,
    },
    "opt": {"ffn_dim": 64, "init_std": 0.15},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def save(name):
        if name not in folders:
            folder = tmp_path_factory.mktemp("family")
            folders[name] = save_random_decoder(folder, name.split()[0], **(OURS | THEIRS)[name])
        return folders[name]

    return save


def eager(folder, auto=AutoModelForCausalLM):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "cache_dir": reference_cache()}
    return auto.from_pretrained(folder, **options).requires_grad_(False)


def outputs(reference, prompts):
    return torch.cat([reference(prompt[None].long())[0][0] for prompt in prompts])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", OURS | THEIRS)
def test_logits_match_transformers_in_ragged_steps_past_the_window(saved, name):
    model, prompts = load(saved(name), threads=1), random_prompts(90, 1, 37)
    assert type(model) is (decoder_class(name.split()[0]) if name in OURS else TransformersDecoder)
    logits = Run(model, prompts).in_random_steps(random.Random(0))
    assert_close(logits, outputs(eager(saved(name)), prompts))
    if name in OURS:
        other = load(saved(name), threads=2)
        assert torch.equal(logits, torch.cat([Run(other, [prompt]).prefill() for prompt in prompts]))


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3", "gpt2", "gemma2", "phi3", "phimoe"])
def test_the_engine_matches_transformers_in_batches_chunks_and_cache_hits(saved, name):
    rig, reference = Rig(str(saved(name))), eager(saved(name))
    core = rig.core(max_step_tokens=24, max_model_len=512, threads=1, run_ahead=True, cuda_graphs=True)
    shared, *ends = (prompt.tolist() for prompt in random_prompts(50, 5, 30, 1))
    prompts = [shared + end for end in ends]
    requests = [ask(prompt, max_tokens=8, ignore_eos=True, logprobs=0) for prompt in prompts]
    results = [rig.one(requests[0], core), *rig.run(requests[1:], core)]
    assert [result.usage.cached_tokens for result in results] == [0, 48, 48]
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        logits = outputs(reference, [torch.tensor(prompt + output.token_ids)])[len(prompt) - 1 : -1]
        best = logits.log_softmax(dim=1).max(dim=1)
        assert output.token_ids == best.indices.tolist()
        assert_close(torch.tensor(output.logprobs.logprobs), best.values)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "granite"])
def test_given_embeddings_are_read_as_inputs_embeds_are(saved, name):
    model, reference, prompts = load(saved(name)), eager(saved(name)), random_prompts(9, 30)
    rows, run = torch.randn(30, 64, generator=torch.Generator().manual_seed(0)), Run(model, prompts)
    context = run.context([(0, 0, 9), (1, 0, 30)], embeddings=[(9, rows)])
    logits = model.logits(model.forward(torch.cat(prompts), context, torch.arange(39)))
    assert_close(logits[:9], outputs(reference, prompts[:1]))
    assert_close(logits[9:], reference(inputs_embeds=rows[None]).logits[0])


def test_transformers_can_run_a_model_whose_layers_differ_in_head_size(tmp_path):
    """Gemma 4 is such a model, though `load_model` would give it to our own layers."""
    sizes = {
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    }
    folder, prompts = save_random_decoder(tmp_path, "gemma4_text", **GEMMA, **sizes), random_prompts(60, 1)
    model = load_from_transformers(
        folder, load_kernels("cpu", torch.device("cpu"), torch.float32), 128, False
    )
    assert_close(Run(model, prompts).in_random_steps(random.Random(0)), outputs(eager(folder), prompts))


def test_a_model_whose_layers_read_token_ids_refuses_prompt_embeds(saved):
    engine = Engine(EngineConfig(model=str(saved("gemma3n_text")), device="cpu", kv_cache_tokens=64))
    with pytest.raises(RequestError, match="takes no prompt_embeds"):
        engine.add("embedded", Request(prompt_embeds=torch.ones(3, 64)))


@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForSequenceClassification"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2"])
def test_a_checkpoint_with_no_language_head_gives_final_states(tmp_path, family, auto):
    folder = save_random_decoder(tmp_path, family, auto=auto, **(OURS | THEIRS)[family])
    model, prompts = load(folder), random_prompts(40)
    run = Run(model, prompts)
    hidden = model.forward(prompts[0], run.context([(0, 0, 40)]), torch.arange(40))
    assert not model.generates
    assert_close(hidden, outputs(eager(folder, AutoModel), prompts))


def real(name):
    folder = resolve(name).folder
    texts = ["The water that leaves a mill wheel runs down a channel called the tailrace. " * 2, "def f(a):"]
    tokenizer = Tokenizer(resolve(name))
    token_ids = [tokenizer.encode(text, "prompt", add_special_tokens=True) for text in texts]
    assert token_ids == AutoTokenizer.from_pretrained(name, cache_dir=reference_cache())(texts).input_ids
    return folder, eager(name), [torch.tensor(ids).int() for ids in token_ids]


@pytest.mark.slow
def test_real_pythia_is_as_near_to_float64_as_transformers_own_float32_is():
    folder, reference, prompts = real("EleutherAI/pythia-70m")
    model = load(folder)
    assert type(model) is TransformersDecoder
    ours = Run(model, prompts).in_random_steps(random.Random(1)).log_softmax(dim=1)
    theirs = outputs(reference, prompts).log_softmax(dim=1)
    exact = outputs(reference.double(), prompts).log_softmax(dim=1)
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()
    assert torch.equal(ours.argmax(dim=1), theirs.argmax(dim=1))


@pytest.mark.slow
def test_real_gpt2_matches_transformers_and_keeps_its_bits_in_any_steps():
    folder, reference, prompts = real("openai-community/gpt2")
    model = load(folder)
    logits, expected = Run(model, prompts).prefill(), outputs(reference, prompts)
    # Its logits share an offset of up to -250, whose rounding changes no probability.
    torch.testing.assert_close(logits.log_softmax(dim=1), expected.log_softmax(dim=1), atol=1e-3, rtol=0)
    assert torch.equal(Run(model, prompts, seed=1).in_random_steps(random.Random(1)), logits)


def test_an_fp8_checkpoint_of_another_family_is_widened(saved, tmp_path):
    reference, prompts = save_fp8(saved("granite"), tmp_path / "fp8", "dynamic"), random_prompts(40)
    assert_close(Run(load(tmp_path / "fp8"), prompts).prefill(), outputs(reference, prompts))


def test_qwen2_as_transformers_4_writes_it_has_a_window_only_if_it_says_so(tmp_path):
    folder, prompts = save_random_decoder(tmp_path, "qwen2"), random_prompts(60)
    for used in False, True:
        edit_config(folder, layer_types=None, max_window_layers=1, use_sliding_window=used, **WINDOW)
        assert_close(Run(load(folder), prompts).prefill(), outputs(eager(folder), prompts))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"rope_scaling": YARN}, "rope_scaling hides the rope_theta in rope_parameters"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "each kind of layer"),
    ],
)
def test_a_rope_theta_that_would_be_lost_is_refused(tmp_path, settings, reason):
    folder = save_random_decoder(tmp_path, "qwen3", rope_parameters={"rope_theta": 1e6})
    edit_config(folder, **settings)
    with pytest.raises(TailraceError, match=reason):
        load(folder)


def test_the_context_limit_is_the_model_s_own(saved, tmp_path):
    kernels = load_kernels("reference", torch.device("cpu"), torch.float32)
    stretched = save_random_decoder(tmp_path, "qwen2", max_position_embeddings=256)
    edit_config(stretched, rope_parameters=YARN)
    assert load_model(stretched, kernels, None).context_limit == 1024
    for name in "gpt2", "gemma":
        with pytest.raises(TailraceError, match="--max-model-len is 1025, but the model's context is 1024"):
            Rig(str(saved(name))).core(max_model_len=1025)
    for name in "llama longrope", "phi3":
        with pytest.raises(TailraceError, match="set --max-model-len to 1024 or less"):
            load_model(saved(name), kernels, None)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mamba", {}, "linear_attention layers"),
        ("lfm3", {"pad_token_id": 0, "layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("bloom", {}, "attention interface"),
        ("granite", {"is_causal": False}, "not causal"),
        ("gemma2", GEMMA | {"use_bidirectional_attention": True}, "not causal"),
        ("qwen3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is True"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_paging_would_change_is_refused_with_the_reason(tmp_path, family, settings, reason):
    with pytest.raises(TailraceError, match=reason):
        load(save_random_decoder(tmp_path, family, **settings))


@pytest.mark.parametrize(
    ("settings", "weights", "reason"),
    [
        ({"model_type": "mill"}, {}, "does not know this model_type"),
        ({"intermediate_size": 128}, {}, r"has shape \[64, 160\], but config.json implies \[64, 128\]"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quant_method is 'hqq'"),
        ({}, {"model.norm.weight": None}, "lacks model.norm.weight"),
        ({}, {"model.extra": torch.ones(1)}, "does not use, such as 'model.extra'"),
    ],
)
def test_a_broken_checkpoint_of_another_family_is_refused(tmp_path, settings, weights, reason):
    folder = save_random_decoder(tmp_path, "gemma", head_dim=16)
    edit_config(folder, **settings)
    edit_weights(folder, weights)
    with pytest.raises(TailraceError, match=reason):
        load(folder)


REMOTE_CODE = """
from pathlib import Path
from transformers import GemmaConfig, GemmaForCausalLM

Path({mark!r}).touch()

class MillConfig(GemmaConfig):
    model_type = "mill"

class MillForCausalLM(GemmaForCausalLM):
    config_class = MillConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.register_forward_hook(lambda module, inputs, x: {change})

    def forward(self, *args, **options):
        output = super().forward(*args, **options)
        output.logits += {offset}
        return output
"""


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """Saves a Gemma whose own code changes one layer's output `x`."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def save(change, offset=0):
        folder = save_random_decoder(tmp_path / "mill", "gemma", head_dim=16)
        Path(folder, "mill.py").write_text(
            REMOTE_CODE.format(mark=str(tmp_path / "ran"), change=change, offset=offset)
        )
        classes = {"AutoConfig": "mill.MillConfig", "AutoModelForCausalLM": "mill.MillForCausalLM"}
        edit_config(folder, model_type="mill", auto_map=classes)
        return {"model": str(folder), "device": "cpu", "kv_cache_tokens": 256}

    return save


def test_remote_code_runs_only_when_it_is_trusted(remote, tmp_path):
    options = remote("-x")
    with pytest.raises(TailraceError, match="--trust-remote-code"):
        Engine(EngineConfig(**options))
    assert not (tmp_path / "ran").exists()

    (prompt,) = random_prompts(20)
    engine = Engine(EngineConfig(**options, trust_remote_code=True))
    (result,) = engine.generate([ask(prompt.tolist(), max_tokens=1, logprobs=0)])
    reference = AutoModelForCausalLM.from_pretrained(options["model"], trust_remote_code=True)
    best = outputs(reference, [prompt])[-1].log_softmax(dim=0).max()
    assert result.outputs[0].cumulative_logprob == pytest.approx(best.item(), abs=2e-4)


@pytest.mark.parametrize("offset", [0, 1000])  # Pythia's logits share one of that size
def test_state_outside_attention_is_caught_by_the_check_at_start(remote, offset):
    with pytest.raises(TailraceError, match="differs from that of its own eager attention"):
        Engine(EngineConfig(**remote("x.cumsum(dim=1)", offset), trust_remote_code=True))


DOUBLING_MODEL = """
from transformers import Qwen3Model

class DoublingModel(Qwen3Model):
    def __init__(self, config):
        super().__init__(config)
        self.norm.register_forward_hook(lambda module, inputs, x: 2 * x)
"""


@pytest.mark.usefixtures("remote")
def test_a_class_of_the_checkpoint_s_own_is_never_served_as_its_parent(tmp_path):
    folder, prompts = save_random_decoder(tmp_path / "own", "qwen3", auto="AutoModel"), random_prompts(20)
    parent = outputs(eager(folder, AutoModel), prompts)
    Path(folder, "own.py").write_text(DOUBLING_MODEL)
    edit_config(folder, auto_map={"AutoModel": "own.Qwen3Model"})  # from before transformers had the class
    assert type(load(folder)) is decoder_class("qwen3")
    edit_config(folder, architectures=["DoublingModel"], auto_map={"AutoModel": "own.DoublingModel"})
    with pytest.raises(TailraceError, match=r"'DoublingModel', which needs .* --trust-remote-code"):
        load(folder)
    kernels = load_kernels("cpu", torch.device("cpu"), torch.float32)
    model = load_model(folder, kernels, 64, trust_remote_code=True)
    run = Run(model, prompts)
    hidden = model.forward(prompts[0], run.context([(0, 0, 20)]), torch.arange(20))
    assert_close(hidden, 2 * parent)
