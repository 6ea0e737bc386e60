import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tailrace import Request, RequestError, TailraceError
from tailrace_engine import Engine, EngineConfig
from tests.support.checkpoints import EOS, reference_cache, save_random_adapter
from tests.support.engines import Rig, ask
from tests.support.interpreter import DEVICE, quiet_interpreter
from tests.support.pooling import (
    EMBEDDER,
    RERANKER,
    TEXTS,
    assert_close,
    pool,
    random_inputs,
    save_random,
    states_of,
)

LONG = "The mill's wheel turns as long as the river runs. " * 300
REAL_TEXTS = [*TEXTS, "", "  Ünïcode\tand CAPITALS\n", LONG, " " * 20_000 + "far along"]


def test_real_embeddings_match_sentence_transformers():
    rig = Rig(EMBEDDER)
    expected = SentenceTransformer(EMBEDDER, device="cpu", cache_folder=reference_cache()).encode(REAL_TEXTS)
    found = pool(rig, inputs=REAL_TEXTS, pooling={"truncate": True}).pooled
    assert (found * expected).sum(1).min() >= 0.9999
    assert_close(found, expected)
    assert_close(pool(rig, query=TEXTS[0], documents=TEXTS).pooled[:, 0], expected[:6] @ expected[0])
    short = pool(rig, inputs=TEXTS, pooling={"dimensions": 32}).pooled
    assert_close(short, expected[:6, :32] / np.linalg.norm(expected[:6, :32], axis=1, keepdims=True))
    with pytest.raises(RequestError, match=r"inputs\[8\] is too long.*limit is 256.*pooling.truncate"):
        pool(rig, inputs=REAL_TEXTS)


@pytest.mark.slow
def test_real_scores_match_sentence_transformers():
    rig = Rig(RERANKER)
    reference = CrossEncoder(RERANKER, device="cpu", cache_folder=reference_cache())
    for query, documents in (
        ("Where does the water go?", [*TEXTS, LONG]),
        (LONG[:1500], ["wheel", LONG[7:1400]]),
    ):
        expected = reference.predict([(query, document) for document in documents])
        found = pool(rig, query=query, documents=documents, pooling={"truncate": True}).pooled
        assert_close(found[:, 0], expected)


@pytest.mark.slow
def test_a_real_classifier_whose_vocabulary_is_a_vocab_txt_matches_transformers():
    name, cache = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", reference_cache()
    texts = ["I loved this wonderful film.", "A dull, endless mess."]
    result = pool(Rig(name), inputs=texts)
    assert [result.labels[best] for best in result.pooled.argmax(1)] == ["POSITIVE", "NEGATIVE"]
    inputs = AutoTokenizer.from_pretrained(name, cache_dir=cache)(texts, padding=True, return_tensors="pt")
    reference = AutoModelForSequenceClassification.from_pretrained(name, cache_dir=cache)
    assert_close(result.pooled, reference(**inputs).logits.softmax(1).detach())


@pytest.mark.parametrize(
    "family", ["Bert", "Roberta", "XLMRoberta", "Camembert", "DistilBert", "Llama", "Qwen3", "GPT2", "Gemma"]
)
def test_classifiers_and_their_states_match_transformers(tmp_path, family):
    more = {"num_key_value_heads": 2} if family in ("Llama", "Qwen3", "Gemma") else {}
    labels = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
    model = save_random(tmp_path, f"{family}ForSequenceClassification", **labels, **more)
    rig, inputs = Rig(str(tmp_path)), [*random_inputs(5, 128), [5, EOS, 9, EOS], [7] * 128]
    logits = torch.cat([model(torch.tensor([token_ids])).logits for token_ids in inputs])

    result = pool(rig, inputs=inputs)
    assert result.labels == ["no", "maybe", "yes"]
    assert_close(result.pooled, logits.softmax(1))
    assert_close(pool(rig, inputs=inputs, pooling={"normalize": False}).pooled, logits)
    every = pool(rig, task="embed", inputs=inputs, pooling={"type": "all"})
    assert every.token_counts == list(map(len, inputs))
    assert_close(every.pooled, np.concatenate([states_of(model, token_ids) for token_ids in inputs]))

    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    pairs = [tokenizer("the fox", text, return_tensors="pt") for text in TEXTS[:2]]
    expected = torch.cat([model(**pair).logits for pair in pairs])
    assert_close(pool(rig, query="the fox", documents=TEXTS[:2]).pooled, expected)
    with pytest.raises(RequestError, match="does not generate text"):
        rig.one(ask("hello", max_tokens=1))


@pytest.mark.parametrize("fixture", ["bert", "llama"])
def test_each_pooling_type_matches_transformers(request, fixture):
    (rig, model), inputs = request.getfixturevalue(fixture), random_inputs(6, 100)
    states = [states_of(model, token_ids) for token_ids in inputs]
    mean, last = [rows.mean(0) for rows in states], [rows[-1] for rows in states]
    cases = {
        "mean": mean,
        "last": last,
        "cls": [rows[0] for rows in states],
        "max": [s.max(0) for s in states],
    }
    for kind, expected in (cases | {None: mean if fixture == "bert" else last}).items():
        assert_close(pool(rig, inputs=inputs, pooling={"type": kind}).pooled, expected)
    cut = np.array(mean)[:, :8]
    options = {"type": "mean", "dimensions": 8, "normalize": True}
    assert_close(pool(rig, inputs=inputs, pooling=options).pooled, cut / np.linalg.norm(cut, axis=1)[:, None])


@quiet_interpreter
@pytest.mark.parametrize("kernels", ["triton", "reference"])
def test_an_encoder_runs_on_the_other_back_ends(bert, kernels):
    (rig, model), inputs = bert, random_inputs(3, 20)
    core = rig.core(kernels=kernels, device=DEVICE.type, dtype="float32", max_model_len=20, run_ahead=True)
    assert_close(pool(rig, core, inputs=inputs).pooled, [states_of(model, ids).mean(0) for ids in inputs])


def test_an_adapter_shapes_only_the_embeddings_that_name_it(llama, tiny_model, tmp_path):
    adapted, token_ids = save_random_adapter(tiny_model, tmp_path).base_model.model, list(range(40, 90))
    engine = Engine(
        EngineConfig(model=tiny_model, device="cpu", kv_cache_tokens=512, lora=(f"a={tmp_path}",))
    )
    results = engine.generate(Request(inputs=[token_ids], lora=name) for name in ("a", None))
    assert [(result.lora, bool(result.lora_digest)) for result in results] == [("a", True), ("", False)]
    for result, model in zip(results, (adapted.requires_grad_(False), llama[1]), strict=True):
        assert_close(result.pooled, states_of(model, token_ids)[-1:])


def test_token_types_reach_the_model(bert):
    rig, model = bert
    token_ids, types = [5, 6, 7, 8], [0, 0, 1, 1]
    typed = states_of(model, token_ids, token_type_ids=torch.tensor([types])).mean(0)
    assert_close(pool(rig, prompt_token_ids=token_ids, token_type_ids=types).pooled, [typed])
    both = pool(rig, inputs=[token_ids, np.array(token_ids)], token_type_ids=[[0] * 4, np.array(types)])
    assert_close(both.pooled, [states_of(model, token_ids).mean(0), typed])


@pytest.mark.parametrize(
    ("architecture", "mode"),
    [("BertModel", "cls"), ("BertModel", "mean_sqrt_len_tokens"), ("MistralModel", "weightedmean")],
)
def test_saved_modules_are_reproduced(tmp_path, architecture, mode):
    save_random(
        tmp_path / "base", architecture, **{"num_key_value_heads": 2} if "Mis" in architecture else {}
    )
    (tmp_path / "base/chat_template.jinja").unlink()
    body = modules.Transformer(
        str(tmp_path / "base"), max_seq_length=24, processor_kwargs={"pad_token": "</s>"}
    )
    stack = [body, modules.Pooling(64, mode), modules.Dense(64, 16), modules.Normalize()]
    prompts = {"query": "find: ", "document": "text: "}
    reference = SentenceTransformer(
        modules=stack, prompts=prompts, default_prompt_name="document", device="cpu"
    )
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    rig = Rig(str(tmp_path / "saved"))
    documents, queries = (reference.encode(TEXTS, prompt_name=name, batch_size=1) for name in (None, "query"))
    assert_close(pool(rig, inputs=TEXTS, pooling={"truncate": True}).pooled, documents)
    assert_close(pool(rig, inputs=TEXTS, pooling={"truncate": True, "prompt_name": "query"}).pooled, queries)
    scores = pool(rig, query=TEXTS[1], documents=TEXTS, pooling={"truncate": True}).pooled
    assert_close(scores[:, 0], documents @ queries[1])


def test_a_cross_encoder_with_one_label_and_no_activation_named_gives_a_sigmoid(tmp_path):
    save_random(tmp_path, "RobertaForSequenceClassification", num_labels=1)
    reference = CrossEncoder(str(tmp_path), device="cpu", processor_kwargs={"pad_token": "</s>"})
    pairs = [reference.tokenizer("fox", text, return_tensors="pt") for text in TEXTS[:2]]
    expected = torch.cat([reference.activation_fn(reference.model(**pair).logits) for pair in pairs])
    assert_close(pool(Rig(str(tmp_path)), query="fox", documents=TEXTS[:2]).pooled, expected.detach())


def test_a_masked_language_model_with_the_old_norm_names_embeds(tmp_path):
    model = save_random(tmp_path, "BertForMaskedLM")
    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
        for n, t in tensors.items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    assert_close(pool(Rig(str(tmp_path)), inputs=[[4, 5, 6]]).pooled, [states_of(model, [4, 5, 6]).mean(0)])


def _module(kind, path=""):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("modules.json", [_module("Transformer"), _module("LSTM", "1_LSTM")], "module .*LSTM"),
        ("modules.json", [{"type": "custom.Transformer"}], "module 'custom.Transformer'"),
        ("modules.json", [_module("Transformer"), _module("Pooling", "../1")], "Pooling in the folder"),
        ("modules.json", [_module("Transformer"), _module("Pooling", "gone")], "lacks gone/config.json"),
        ("modules.json", {"0": "Transformer"}, "does not hold a JSON array"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "pooling mode"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"num_hidden_layers": 1}, "does not use"),
    ],
)
def test_what_is_not_reproduced_is_refused_at_start(tmp_path, name, content, reason):
    save_random(tmp_path, "BertModel")
    (tmp_path / "1_Pooling").mkdir()
    files = {
        "config.json": json.loads((tmp_path / "config.json").read_text()),
        "modules.json": [_module("Transformer"), _module("Pooling", "1_Pooling")],
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    }
    files[name] = files[name] | content if name == "config.json" else content
    for file_name, settings in files.items():
        (tmp_path / file_name).write_text(json.dumps(settings))
    with pytest.raises(TailraceError, match=reason):
        Rig(str(tmp_path)).one(Request(inputs=["a"]))
