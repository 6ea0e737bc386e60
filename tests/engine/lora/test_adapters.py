"""LoRA adapters on the bare engine, with PEFT as the reference."""

import json
import shutil
import weakref

import pytest
import torch
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import Pooling, Request, Sampling
from tailrace_engine import Engine, EngineConfig
from tests.support.checkpoints import VOCABULARY, save_random_adapter, save_tokenizer
from tests.support.engines import ask, content
from tests.support.images import chat, file_of, noise, save_random_smolvlm

PROMPT = list(range(40, 90))
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 12, "ignore_eos": True, "logprobs": 2}
KINDS = {
    "plain": {"r": 8, "lora_alpha": 16},
    "rslora": {"r": 6, "lora_alpha": 3, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]},
    "patterns": {
        "r": 4,
        "rank_pattern": {"k_proj": 17, r"^model\.layers\.1\.mlp\..*": 1},
        "alpha_pattern": {"0.self_attn.o_proj": 30},
        "exclude_modules": ["q_proj"],
    },
    "one-layer": {"layers_to_transform": [1], "target_modules": ["q_proj", "down_proj"], "lora_alpha": 32},
}
WEIGHTS, Q_PROJ = "adapter_model.safetensors", "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    """Returns a folder with a subfolder for each kind of adapter, and PEFT's model for each."""
    root = tmp_path_factory.mktemp("adapters")
    return root, {name: save_random_adapter(tiny_model, root / name, **kind) for name, kind in KINDS.items()}


@pytest.fixture(scope="module")
def start(tiny_model, saved):
    lora = tuple(f"{name}={saved[0] / name}" for name in KINDS)
    defaults = {"model": tiny_model, "device": "cpu", "kv_cache_tokens": 2048, "lora": lora}
    return lambda **options: Engine(EngineConfig(**defaults | options))


@pytest.fixture(scope="module")
def engine(start):
    return start()


def under(name, prompt=PROMPT, **sampling):
    return replace(ask(prompt, **sampling or SAMPLED), lora=name)


def assert_agrees(result, reference):
    output = result.outputs[0]
    with torch.no_grad():
        logits = reference(torch.tensor([PROMPT + output.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(logits)), output.token_ids]
    found = torch.tensor([output.logprobs.logprobs[start] for start in output.logprobs.start_indices])
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_different_adapters_in_one_batch_each_agree_with_peft(start, saved, kernels):
    base, *results = start(kernels=kernels).generate(under(name) for name in [None, *KINDS])
    for name, result in zip(KINDS, results, strict=True):
        assert_agrees(result, saved[1][name])
        assert result.outputs != base.outputs


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "qwen3", "mistral"])
def test_other_families_and_bfloat16_files_agree_with_peft(start, tmp_path, family):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
    if family != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
    config = AutoConfig.for_model(family, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=1, **sizes)
    model, folder = str(tmp_path / "model"), tmp_path / "adapter"
    AutoModelForCausalLM.from_config(config).save_pretrained(model)
    save_tokenizer(model)
    reference = save_random_adapter(model, folder, fan_in_fan_out=family == "gpt2")
    save_file({name: t.bfloat16() for name, t in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)
    reference.load_adapter(folder, "rounded")
    reference.set_adapter("rounded")
    [result] = start(model=model, lora=(f"a={folder}",)).generate([under("a")])
    assert_agrees(result, reference.eval())


@pytest.mark.parametrize(
    "options",
    [
        {"max_step_tokens": 13, "run_ahead": True, "cuda_graphs": True, "max_loras": 2},
        {"kv_cache_tokens": 160, "preemption": "swap", "swap_tokens": 512, "threads": 1},
    ],
    ids=str,
)
def test_a_result_has_the_same_bits_alone_and_in_any_batch(engine, start, options):
    requests = [under(name, PROMPT[n:]) for n, name in enumerate([*KINDS, None, "plain", "plain"])]
    requests += [under("rslora", beam_width=2, max_tokens=4), under("plain", prompt_logprobs=1, max_tokens=2)]
    alone = [content(engine.generate([request])[0]) for request in requests]
    assert list(map(content, start(**options).generate(requests))) == alone


def test_a_name_loaded_again_changes_no_running_request_and_hits_no_old_block(engine, start, saved):
    old, new = map(content, engine.generate([under("plain"), under("rslora")]))
    changing = start(lora=(), max_loras=1)
    changing.load_adapter("x", str(saved[0] / "plain"))
    first = [changing.generate([under(name)])[0] for name in (None, "x", "x")]
    assert [result.usage.cached_tokens for result in first] == [0, 0, 48]
    changing.add("running", replace(under("x"), output="final"))
    assert changing.step() == []
    changing.load_adapter("x", str(saved[0] / "rslora"))
    changing.add("later", replace(under("x"), output="final"))
    changing.unload_adapter("x")
    results = {}
    while changing.has_work:
        results.update(changing.step())
    assert (content(results["running"]), content(results["later"])) == (old, new)
    assert results["later"].usage.cached_tokens == 0
    with pytest.raises(RequestError, match="none is loaded"):
        changing.add("too late", under("x"))


def test_only_the_most_recently_used_stay_in_memory_and_changed_files_are_not_served(start, saved, tmp_path):
    root = shutil.copytree(saved[0], tmp_path / "copy")
    engine = start(max_loras=2, lora=tuple(f"{name}={root / name}" for name in KINDS))
    weights = {}
    for name in ["plain", "rslora", "plain", "patterns"]:
        engine.generate([under(name)])
        weights[name] = weakref.ref(engine._adapters.weights(engine._adapters.record(name)).values)
    assert [name for name, values in weights.items() if values() is not None] == ["plain", "patterns"]
    shutil.copytree(root / "plain", root / "rslora", dirs_exist_ok=True)
    [result] = engine.generate([under("rslora")])
    assert (result.error.code, result.usage.completion_tokens) == ("failed", 0)
    assert "not those that were loaded" in result.error.message


def test_a_decoder_embeds_under_an_adapter(engine, saved):
    request = Request(prompt_token_ids=PROMPT, task="embed", pooling=Pooling(type="last", normalize=False))
    [result] = engine.generate([replace(request, lora="plain")])
    with torch.no_grad():
        states = saved[1]["plain"](torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[-1]
    torch.testing.assert_close(torch.tensor(result.pooled), states[:, -1], atol=2e-4, rtol=0)


def test_smolvlm_takes_an_adapter_of_its_decoder_and_none_of_its_vision_encoder(start, tmp_path):
    model = str(save_random_smolvlm(tmp_path / "model"))
    for name, targets in ("both", ["q_proj"]), ("text", r".*text_model.*_proj"):
        config = LoraConfig(target_modules=targets, init_lora_weights=False)
        reference = get_peft_model(AutoModelForImageTextToText.from_pretrained(model), config).eval()
        reference.save_pretrained(tmp_path / name)
    engine = start(model=model, lora=(f"text={tmp_path / 'text'}",))
    with pytest.raises(TailraceError, match=r"it adapts model\.vision_model"):
        engine.load_adapter("both", str(tmp_path / "both"))

    sampling = Sampling(temperature=0, max_tokens=1, logprobs=0)
    request = Request(messages=chat(file_of(noise(0)), "What?"), sampling=sampling)
    base, adapted = (engine.generate([replace(request, lora=name)])[0] for name in (None, "text"))
    processor = AutoProcessor.from_pretrained(model)
    text = processor.apply_chat_template(request.messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[noise(0)], add_special_tokens=False, return_tensors="pt")
    with torch.no_grad():
        best = reference(**inputs).logits[0, -1].log_softmax(dim=0).max()
    assert adapted.outputs[0].cumulative_logprob == pytest.approx(best.item(), abs=2e-4)
    assert adapted.outputs != base.outputs


def test_a_request_cannot_name_a_path(engine, saved):
    with pytest.raises(RequestError, match="use one of one-layer, patterns, plain, rslora"):
        engine.generate([under(str(saved[0] / "plain"))])


def setting(**changes):
    def change(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def storing(name, tensor):
    def change(folder):
        tensors = load_file(folder / WEIGHTS) | {name: tensor}
        save_file({name: t for name, t in tensors.items() if t is not None}, folder / WEIGHTS)

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (setting(use_dora=True), "sets use_dora"),
        (setting(modules_to_save=["lm_head"]), "sets modules_to_save"),
        (setting(alora_invocation_tokens=[1]), "sets alora_invocation_tokens"),
        (setting(an_option_of_next_year=1), "sets an_option_of_next_year"),
        (setting(init_lora_weights="pissa"), "pissa, which changes the base"),
        (setting(peft_type="IA3"), "IA3"),
        (setting(r=0), r"\$\.r"),
        (setting(r=4), r"has shape \[8, 160\], but .* need \[4, 160\]"),
        (setting(r=257), "--max-lora-rank is 256"),
        (setting(lora_alpha=1e300), "NaN or infinity"),
        (setting(rank_pattern={"(": 2}), "pattern"),
        (
            setting(target_modules=["down_proj"], layers_to_transform=1),
            "0.mlp.down_proj, which its config does not",
        ),
        (storing(f"{Q_PROJ}.lora_B.weight", None), "lora_B is missing"),
        (storing(f"{Q_PROJ}.lora_A.weight", torch.full((8, 64), torch.nan)), "NaN"),
        (storing(f"{Q_PROJ}.lora_A.weight", torch.zeros(8, 64, dtype=torch.int8)), "is I8"),
        (storing(f"{Q_PROJ}.base_layer.bias", torch.zeros(64)), "base_layer.bias"),
        (storing("base_model.model.lm_head.lora_A.weight", torch.zeros(8, 64)), "lm_head; only the q_proj"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "as safetensors"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1]), "damaged"),
        (lambda folder: (folder / "adapter_config.json").write_text("[1"), "not valid"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_what_would_not_match_peft_is_refused_by_name(engine, saved, tmp_path, change, cause):
    folder = shutil.copytree(saved[0] / "plain", tmp_path / "changed")
    change(folder)
    with pytest.raises(TailraceError, match=f"cannot load adapter 'plain' from '.*': .*{cause}"):
        engine.load_adapter("plain", str(folder))
    assert engine.generate([under("plain")])[0].error is None


@pytest.mark.parametrize("lora", [("folder",), ("a=",), ("a=b", "a=c"), ("a b=c",)])
def test_a_malformed_option_is_refused(start, lora):
    with pytest.raises(TailraceError, match="must be"):
        start(lora=lora)
