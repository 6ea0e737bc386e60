"""Each token's scores and offsets, and the entities that they form, against transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForTokenClassification, AutoTokenizer, PreTrainedTokenizerFast, pipeline

from tailrace import Pooling, Request, RequestError, TailraceError, TokenScores
from tailrace.cli.terminal import Echo
from tests.support.checkpoints import EOS, TRAINING_TEXT, VOCABULARY, reference_cache
from tests.support.engines import Rig, Stream, ask
from tests.support.interpreter import DEVICE, quiet_interpreter
from tests.support.pooling import TAGS, TEXTS, assert_close, pool, random_inputs, save_random, states_of

TAGGER = "dslim/bert-base-NER"
AWKWARD = "  İİ Zoe\u0308 👩\u200d🔬🙂 met\r\nthe FOX in 東京,\tİzmir  and Straße. "
LONG = "İ The 🙂 fox cafe\u0301 日本\r\n" * 400
GROUPED = {"num_key_value_heads": 2}


def logits_of(model, inputs):
    return torch.cat([model(torch.tensor([token_ids])).logits[0] for token_ids in inputs])


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Bert", {}),
        ("Llama", GROUPED),
        *((family, {}) for family in ("Roberta", "XLMRoberta", "Camembert", "DistilBert", "GPT2")),
        ("Qwen3", GROUPED | {"token_classification_bias": False}),
        ("Gemma", GROUPED),  # This family and the next run through transformers.
        ("GPTNeoX", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_scores_match_transformers_and_keep_their_bits_in_a_crowd(tmp_path, family, config):
    model = save_random(tmp_path, f"{family}ForTokenClassification", id2label=TAGS, **config)
    rig, inputs = Rig(str(tmp_path)), [*random_inputs(5, 128), [5, EOS, 9, EOS], [7] * 128]
    logits = logits_of(model, inputs)

    result = pool(rig, inputs=inputs)
    assert (result.labels, result.token_counts) == (list(TAGS.values()), list(map(len, inputs)))
    assert result.token_offsets is None
    assert_close(result.pooled, logits.softmax(1))
    assert_close(pool(rig, inputs=inputs, pooling={"normalize": False}).pooled, logits)
    embedded = pool(rig, task="embed", inputs=inputs[:1], pooling={"type": "all"})
    assert_close(embedded.pooled, states_of(model, inputs[0]))
    if family not in ("Gemma", "GPTNeoX"):
        alone = [pool(rig, inputs=[token_ids]).pooled for token_ids in inputs]
        crowd = rig.run([Request(inputs=random_inputs(9, 60)), Request(inputs=inputs)])[1]
        assert np.array_equal(np.concatenate(alone), result.pooled)
        assert np.array_equal(crowd.pooled, result.pooled)
    if family == "Llama":
        assert np.array_equal(pool(rig, rig.core(max_step_tokens=24), inputs=inputs).pooled, result.pooled)


@pytest.mark.slow
@quiet_interpreter
def test_scores_on_triton_match_transformers(tagger):
    (rig, model), inputs = tagger, random_inputs(3, 20)
    core = rig.core(kernels="triton", device=DEVICE.type, dtype="float32", max_model_len=20, run_ahead=True)
    assert_close(pool(rig, core, inputs=inputs).pooled, logits_of(model, inputs).softmax(1))


@pytest.mark.slow
def test_real_scores_offsets_and_entities_match_the_pipeline():
    texts = [
        "My name is Wolfgang and I live in Berlin.",
        "🙂 Zoe\u0308 Kravitz met Angela Merkel\r\nat Tailrace Industries in 東京, not São Paulo.",
        "Jean-Luc Picard's crew left Okhotskoye for the U.S. and the European Space Agency.",
        "nothing here",
    ]
    model = AutoModelForTokenClassification.from_pretrained(TAGGER, cache_dir=reference_cache())
    model.requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(TAGGER, cache_dir=reference_cache())
    reference = pipeline("token-classification", model=model, tokenizer=tokenizer, device="cpu")
    *found, empty = TokenScores.split(pool(Rig(TAGGER), inputs=[*texts, ""]), [*texts, ""])
    assert (empty.offsets.tolist(), empty.entities()) == ([[-1, -1]] * 2, [])
    assert [(each.label, each.text) for each in found[0].entities()] == [
        ("PER", "Wolfgang"),
        ("LOC", "Berlin"),
    ]
    for text, tokens in zip(texts, found, strict=True):
        assert_close(tokens.scores, logits_of(model, [tokenizer.encode(text)]).softmax(1))
        each_token = reference(text, ignore_labels=[])
        assert tokens.offsets.tolist() == [[-1, -1], *([t["start"], t["end"]] for t in each_token), [-1, -1]]
        for strategy in "simple", "first", "average", "max":
            expected = reference(text, aggregation_strategy=strategy)
            entities = tokens.entities(strategy)
            assert [(each.label, each.start, each.end, each.text) for each in entities] == [
                (each["entity_group"], each["start"], each["end"], text[each["start"] : each["end"]])
                for each in expected
            ]
            assert_close(np.array([each.score for each in entities]), [each["score"] for each in expected])


def save_tokenizer_of_kind(folder, kind):
    """A tokenizer as BERT's uncased, RoBERTa's with a prefix space, or XLM-RoBERTa's."""
    tokenizer, alphabet = Tokenizer(models.BPE(unk_token="<unk>")), []
    tokenizer.post_processor = processors.BertProcessing(("</s>", 1), ("<s>", 0))
    if kind == "uncased":
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "prefix space":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    options = {"special_tokens": ["<s>", "</s>", "<unk>"], "initial_alphabet": alphabet}
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **options)
    tokenizer.train_from_iterator(TRAINING_TEXT, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@pytest.fixture
def folder(tagger, tmp_path):
    """A copy of the token classifier, to change."""
    return Path(shutil.copytree(tagger[0].checkpoint.folder, tmp_path / "copy"))


@pytest.mark.parametrize("kind", ["bytes", "uncased", "prefix space", "metaspace"])
def test_offsets_index_the_callers_text_however_it_is_truncated(tagger, folder, kind):
    if kind != "bytes":
        save_tokenizer_of_kind(folder, kind)
    rig, tokenizer = Rig(str(folder)), AutoTokenizer.from_pretrained(folder)
    texts = [AWKWARD, "The fox </s> is quick.", LONG]
    for side, limit in ("right", 130), ("left", 130), ("left", 9):
        tokenizer.truncation_side = side
        options = {"truncation_side": side, "truncate_prompt_tokens": limit}
        result = pool(rig, tagger[0].default_core, options, inputs=texts)
        assert result.token_offsets.dtype == np.int32
        for text, tokens in zip(texts, TokenScores.split(result, texts), strict=True):
            # When transformers cuts on the left, it leaves the space on the token that is then the first.
            uncut = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
            expected = tokenizer(text, truncation=True, max_length=limit).encodings[0]
            count = expected.sequence_ids.count(0)
            kept = map(list, uncut[-count:] if side == "left" else uncut[:count])
            assert tokens.offsets.tolist() == [
                next(kept) if of == 0 else [-1, -1] for of in expected.sequence_ids
            ]
            assert_close(tokens.scores, logits_of(tagger[1], [expected.ids]).softmax(1))


@pytest.mark.parametrize("side", ["right", "left"])
def test_offsets_allow_for_a_prompt_and_for_lower_casing_that_changes_the_length(tagger, folder, side):
    files = {
        "modules.json": [{"type": "sentence_transformers.models.Transformer"}],
        "sentence_bert_config.json": {"do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"tag": "İ🙂 tag: "}},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    rig, tokenizer = Rig(str(folder)), AutoTokenizer.from_pretrained(folder)
    options = {"prompt_name": "tag", "truncate": True, "truncation_side": side}
    tokenizer.truncation_side = side
    texts = ["the" + AWKWARD, LONG]
    result = pool(rig, tagger[0].default_core, options, inputs=texts)
    for text, tokens in zip(texts, TokenScores.split(result, texts), strict=True):
        whole = "İ🙂 tag: " + text
        # This has the place in `text` of each character that the tokenizer reads.
        places = [at for at, letter in enumerate(whole, len(text) - len(whole)) for _ in letter.lower()]
        encoding = tokenizer(whole.lower(), truncation=True, max_length=130).encodings[0]
        spans = [(places[start], places[end - 1] + 1) for start, end in encoding.offsets[1:]]
        expected = [[max(0, start), end] if end > 0 else [-1, -1] for start, end in spans]
        assert tokens.offsets.tolist() == [[-1, -1], *expected]
    first = next(span for span in result.token_offsets.tolist() if span[0] >= 0)
    assert first == [0, 3]  # The token " the" begins in the prompt.


def in_windows(model, tokenizer, text, limit, is_causal=False):
    """The offsets and scores of a text's own tokens, each from the best of transformers' windows."""
    stride = (limit - tokenizer.num_special_tokens_to_add()) // 4
    options = {"truncation": True, "max_length": limit, "stride": stride, "return_overflowing_tokens": True}
    best, start = {}, 0
    for window in tokenizer(text, **options).encodings:
        scores = logits_of(model, [window.ids]).softmax(1).numpy()
        own = [place for place, of in enumerate(window.sequence_ids) if of == 0]
        for number, place in enumerate(own):
            context = number if is_causal else min(number, len(own) - 1 - number)
            if context >= best.get(start + number, [0])[0]:
                best[start + number] = context, list(window.offsets[place]), scores[place]
        start += len(own) - stride
    _, offsets, scores = zip(*best.values(), strict=True)
    return list(offsets), np.array(scores)


@pytest.mark.parametrize("kind", ["uncased", "decoder"])
def test_a_long_text_is_labelled_whole_from_overlapping_windows(tagger, folder, kind):
    if kind == "decoder":
        model = save_random(folder, "LlamaForTokenClassification", id2label=TAGS, **GROUPED)
    else:
        model = tagger[1]
        save_tokenizer_of_kind(folder, kind)
    rig, tokenizer = Rig(str(folder)), AutoTokenizer.from_pretrained(folder)
    texts = [LONG[:300], "the fox", *("a " * count for count in range(19, 40))]
    result = pool(rig, rig.core(max_model_len=22), inputs=texts)
    for text, tokens in zip(texts, TokenScores.split(result, texts), strict=True):
        offsets, scores = in_windows(model, tokenizer, text, 22, is_causal=kind == "decoder")
        is_own = tokens.offsets[:, 0] >= 0
        assert len(tokens.scores) == len(tokenizer.encode(text))
        assert tokens.offsets[is_own].tolist() == offsets
        assert_close(tokens.scores[is_own], scores)


def test_every_window_begins_with_the_prompt(tagger, folder):
    prompts = {"tag": "the fox: ", "long": "the fox: " * 40}
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    rig, core, text = Rig(str(folder)), tagger[0].default_core, "the" + LONG[:200]
    result = pool(rig, core, {"prompt_name": "tag"}, prompt=text)
    ids = AutoTokenizer.from_pretrained(folder).encode(prompts["tag"] + text)
    head = int((result.token_offsets[:, 0] < 0).sum())
    step = 130 - head - (130 - head) // 4
    last_start = range(head, len(ids) - (130 - head) // 4, step)[-1]
    assert 1 < head < last_start
    assert_close(result.pooled[-5:], logits_of(tagger[1], [ids[:head] + ids[last_start:]]).softmax(1)[-5:])
    with pytest.raises(RequestError, match="prompt and special tokens take"):
        pool(rig, core, {"prompt_name": "long"}, prompt=text)


@pytest.mark.parametrize("first_limit", [64, 100])
def test_a_long_text_resumes_with_the_same_bits_whatever_the_first_limit(tagger, monkeypatch, first_limit):
    monkeypatch.setattr("tailrace_engine.pooling.output_processor.SAVE_INTERVAL_SECONDS", 0)
    rig, stream = tagger[0], Stream(Request(inputs=["the fox", LONG[:2000]]))
    rig.serve([stream], rig.core(max_model_len=first_limit, max_step_tokens=128), steps=4)
    assert stream.progress
    assert not stream.finished
    rig.serve([stream], core := rig.core(max_model_len=64))
    assert np.array_equal(stream.merged().pooled, rig.one(stream.request, core).pooled)


def test_token_ids_beside_texts_have_no_offsets(tagger):
    inputs = [[5, 6, 7], "the fox"]
    result = pool(tagger[0], inputs=inputs)
    assert result.token_offsets.tolist()[:4] == [[-1, -1]] * 4
    assert result.token_offsets[-1, 1] == len("the fox")
    ids, _ = TokenScores.split(result, inputs)
    assert (ids.offsets, ids.scores.shape) == (None, (3, len(TAGS)))
    with pytest.raises(ValueError, match="token ids have no offsets"):
        ids.entities()


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"inputs": ["a", [5] * 131]}, "too_large", r"inputs\[1\] is too long.*is 130.*pooling.truncate"),
        ({"inputs": ["a", "b" * (2**20 + 1)]}, "too_large", r"inputs\[1\] .* 1048577 characters.*in parts"),
        ({"inputs": ["a"], "task": "classify"}, "unsupported", "labels tokens.*token_classify"),
        ({"query": "a", "documents": ["b"]}, "unsupported", "cannot do task score"),
        ({"query": "a", "documents": ["b"], "task": "token_classify"}, "invalid_request", "give inputs"),
        ({"inputs": ["a"], "pooling": Pooling(type="mean")}, "invalid_request", "pooling.type is for embed"),
        ({"inputs": ["a"], "pooling": Pooling(dimensions=2)}, "invalid_request", "dimensions is for embed"),
    ],
)
def test_a_bad_request_says_what_was_expected(tagger, fields, code, message):
    with pytest.raises(RequestError, match=message) as refusal:
        tagger[0].one(Request(**fields))
    assert refusal.value.code == code


def test_other_models_refuse_the_task_and_a_token_classifier_generates_nothing(tagger, bert):
    with pytest.raises(RequestError, match="needs a model for token classification"):
        bert[0].one(Request(task="token_classify", inputs=["a"]))
    with pytest.raises(RequestError, match=r"does not generate text.*--entities"):
        tagger[0].one(ask("hello", max_tokens=1))


def test_offsets_count_towards_the_limit_on_a_result(tagger):
    rig, result = tagger[0], pool(tagger[0], prompt=TEXTS[0])
    size = result.pooled.nbytes + result.token_offsets.nbytes
    pool(Rig(rig.checkpoint.folder, max_result_bytes=size), rig.default_core, prompt=TEXTS[0])
    with pytest.raises(RequestError, match=f"{size} bytes.*fewer inputs"):
        pool(Rig(rig.checkpoint.folder, max_result_bytes=size - 1), rig.default_core, prompt=TEXTS[0])


def test_a_tokenizer_that_gives_no_offsets_says_so(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ByT5Tokenizer"}))
    with pytest.raises(TailraceError, match=r"ByT5Tokenizer .* no character offsets"):
        Rig(str(folder))


def test_an_embedder_that_was_tuned_from_a_token_classifier_embeds(tagger, folder):
    kinds = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "cls"}))
    assert_close(pool(Rig(str(folder)), inputs=[[4, 5]]).pooled, states_of(tagger[1], [4, 5])[:1])


def test_an_encoder_of_another_family_is_refused(tmp_path):
    save_random(tmp_path, "ElectraForTokenClassification")
    with pytest.raises(TailraceError, match="electra"):
        Rig(str(tmp_path)).core()


def test_the_command_line_prints_a_line_of_json_for_each_token(tagger, capsys):
    result = pool(tagger[0], inputs=[[5], "the"])
    with Echo() as terminal:
        terminal.add(result)
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert np.array_equal([line.pop("scores") for line in lines], result.pooled)
    assert [line.pop("label") for line in lines] == [TAGS[best] for best in result.pooled.argmax(1)]
    assert lines[:2] == [{"input": 0}, {"input": 1}]
    assert (lines[2]["start"], lines[-1]["end"], lines[-1]["input"]) == (0, 3, 1)
