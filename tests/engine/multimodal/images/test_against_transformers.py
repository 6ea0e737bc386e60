import shutil

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tailrace_engine import Engine, EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tests.support.checkpoints import reference_cache
from tests.support.engines import Rig
from tests.support.images import REAL_VISION_MODEL, greedy, look, noise, opened, processed


def assert_agrees(result, model, inputs, tolerance):
    """transformers scores our tokens in one pass. Each must be its first choice, with the same logprob."""
    output = result.outputs[0]
    assert result.usage.prompt_tokens == inputs["input_ids"].shape[1]
    token_ids = torch.cat([inputs["input_ids"], torch.tensor([output.token_ids[:-1]])], 1)
    pixels = {name: value for name, value in inputs.items() if name.startswith("pixel")}
    with torch.no_grad():
        logits = model(input_ids=token_ids, **pixels, logits_to_keep=len(output.token_ids)).logits
    best = logits[0].log_softmax(-1).max(-1)
    assert output.token_ids == best.indices.tolist()
    assert output.logprobs.logprobs == pytest.approx(best.values.tolist(), abs=tolerance)


@pytest.fixture(scope="module")
def reference(tiny_vision_model):
    return AutoModelForImageTextToText.from_pretrained(tiny_vision_model)


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        (["No image."], {}),
        ([noise(1), "What is it?"], {}),
        (["This", noise(1, 20, 90), noise(2, 200, 30), "or\n", noise(3, 3, 3)], {}),
        ([noise(1), noise(1)], {"do_image_splitting": False}),
        ([noise(1, 300, 200)], {"size": {"longest_edge": 200}, "resample": 2}),
        ([noise(1, 100, 30), noise(2, 40, 40)], {"do_resize": False}),
    ],
)
def test_a_random_checkpoint_agrees(rig, processor, reference, parts, options):
    request, inputs = look(*parts, mm_processor_kwargs=options), processed(processor, parts, **options)
    assert opened(rig, request).prompt_token_ids == inputs["input_ids"][0].tolist()
    assert_agrees(rig.one(request), reference, inputs, 1e-4)


def test_the_smolvlm_model_type_agrees_too(tiny_vision_model, processor, tmp_path):
    config = shutil.copytree(tiny_vision_model, tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace("idefics3", "smolvlm").replace("Idefics3", "SmolVLM"))
    reference = AutoModelForImageTextToText.from_pretrained(config.parent)
    assert type(reference).__name__ == "SmolVLMForConditionalGeneration"
    result = Rig(str(config.parent)).one(look(noise(1)))
    assert_agrees(result, reference, processed(processor, [noise(1)]), 1e-4)


@pytest.mark.slow
def test_the_real_model_agrees():
    folder = resolve(REAL_VISION_MODEL).folder
    picture = Image.new("RGB", (400, 180), "white")
    ImageDraw.Draw(picture).ellipse((130, 20, 270, 160), fill="red")
    parts, options = [picture, "What shape is this, and what color?"], {"size": {"longest_edge": 600}}
    engine = Engine(EngineConfig(model=folder, device="cpu", kv_cache_tokens=512))
    (result,) = engine.generate([look(*parts, mm_processor_kwargs=options, sampling=greedy(10))])
    del engine
    cache = reference_cache()
    inputs = processed(AutoProcessor.from_pretrained(REAL_VISION_MODEL, cache_dir=cache), parts, **options)
    assert inputs["pixel_values"].shape[1] == 3
    reference = AutoModelForImageTextToText.from_pretrained(
        REAL_VISION_MODEL, dtype="float32", cache_dir=cache
    )
    assert_agrees(result, reference, inputs, 1e-3)
    assert "circle" in result.text.lower()
