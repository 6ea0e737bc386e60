"""The target that takes an entry on through the frontend, and for a decoder through the engine too."""

import base64
import io
import json

import soundfile
from msgspec.structs import replace

from tailrace.wire.errors import RequestError
from tailrace.wire.results import encode_result
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.messages import CoreInfo
from tailrace_engine.startup import start_frontend
from tests.fuzz import samples
from tests.fuzz.mutations import as_msgpack
from tests.fuzz.wire_targets import ENVELOPE, checked_request, entry, large_entry
from tests.support import gemma3_vision, images, qwen_vl

INFO = CoreInfo("cpu", "cpu", 400, 448, 64, 512, block_size=16, kv_blocks=64, swap_blocks=0, hidden_size=64)
VOCABULARY_OF_WHISPER = 51865


def image_requests():
    picture, side = images.noise(0, 9, 7), images.TILE_PIXELS
    files = [images.file_of(picture, kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP")]
    parts = [*files, images.url_part(images.data_url(picture), detail="low")]
    parts += [samples.tensor([4, 5, 3], "uint8"), samples.tensor([3, 4, 5])]
    pixels = samples.tensor([1, 3, side, side], "float16")
    unsplit = {"do_image_splitting": False, "size": {"longest_edge": side}}
    mask = {"shared": ["bool", [1, side, side], b"\1" * side**2], "count": 1}
    given = {"messages": images.chat({"type": "image"})}
    return [
        *({"messages": images.chat("what", part)} for part in parts),
        {"messages": images.chat(files[0], files[1]), "mm_processor_kwargs": unsplit},
        given | {"mm_inputs": {"pixel_values": {"flat": pixels, "slices": [[0, 1]]}}},
        given | {"mm_inputs": {"pixel_values": {"batched": pixels}, "pixel_attention_mask": mask}},
    ]


def gemma3_requests():
    file, side = images.file_of(images.noise(0, 19, 7)), gemma3_vision.IMAGE_PIXELS
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 3, "pan_and_scan_max_num_crops": 2}
    inputs = {"pixel_values": samples.tensor([2, 3, side, side], "float16"), "num_crops": [1]}
    return [
        {"messages": images.chat(file), "mm_processor_kwargs": crops},
        {"messages": images.chat({"type": "image"}), "mm_inputs": inputs},
    ]


def qwen_requests():
    file = images.file_of(images.noise(0, 9, 7))
    url = "data:video/jpeg;base64," + ",".join([base64.b64encode(file).decode()] * 3)
    parts = [
        {"type": "image", "image": file, "min_pixels": 200, "resized_height": 20, "resized_width": 9},
        {"type": "video", "video": [file], "sample_fps": "1", "total_pixels": 500},
        {"type": "video", "video": [file, samples.tensor([7, 9, 3], "uint8")], "fps": 0.5},
        {"type": "video", "video": samples.tensor([3, 4, 5, 3])},
        {"type": "video_url", "video_url": {"url": url, "fps": 3}},
    ]
    options = {"size": {"shortest_edge": 64, "longest_edge": 640}, "max_pixels": 256, "fps": 1}
    patches = samples.tensor([8, 6 * qwen_vl.PATCH**2], "float16")
    inputs = {"pixel_values": {"flat": patches, "slices": [[0, 8]]}, "image_grid_thw": [[1, 2, 4]]}
    inputs |= {"pixel_values_videos": patches, "video_grid_thw": [[2, 2, 2]], "second_per_grid_ts": [0.5]}
    return [
        *({"messages": images.chat("what", part), "mm_processor_kwargs": options} for part in parts),
        {"messages": images.chat(parts[-1]), "mm_processor_kwargs": {"fps": [2]}},
        {"messages": images.chat({"type": "image"}, {"type": "video", "fps": 1}), "mm_inputs": inputs},
        {"prompt_token_ids": [qwen_vl.IMAGE_ID] * 2 + [qwen_vl.VIDEO_ID] * 2, "mm_inputs": inputs},
    ]


def speech_requests():
    soundfile.write(flac := io.BytesIO(), [0.1, -0.1] * 200, 22050, format="FLAC")
    return [*samples.SPEECH_REQUESTS, {"audio": flac.getvalue()}]


class Models:
    """`models.json` in the folder says where each checkpoint is."""

    def __init__(self, folder):
        models = json.loads((folder / "models.json").read_text())
        limits = {"device": "cpu", "threads": 1, "kv_cache_tokens": 1024, "max_model_len": 128, "max_n": 16}
        self._engine = Engine(EngineConfig(model=models.pop("decoder"), **limits))
        self._frontends = {
            name: start_frontend(resolve(model), EngineConfig(model=model, max_image_pixels=2**22))
            for name, model in models.items()
        }
        self._bodies = {"decoder": samples.TEXT_REQUESTS, "encoder": samples.ENCODER_REQUESTS}
        self._bodies |= {"vision": image_requests(), "speech": speech_requests()}
        self._infos = {"encoder": replace(INFO, generates=False), "vision": INFO}
        self._infos["speech"] = replace(INFO, vocabulary_size=VOCABULARY_OF_WHISPER)
        self._bodies["seq2seq"], self._infos["seq2seq"] = samples.SEQ2SEQ_REQUESTS, INFO
        self._bodies["tagger"], self._infos["tagger"] = samples.TAGGER_REQUESTS, self._infos["encoder"]
        for name, bodies in (
            ("gemma3", gemma3_requests),
            ("qwen2_5_vl", qwen_requests),
            ("qwen3_vl", qwen_requests),
        ):
            self._bodies[name], self._infos[name] = bodies(), INFO
        for name, bodies in self._bodies.items():  # loads all that is lazy, and shows that these are valid
            for body in bodies:
                self.feed((name, {b"body": as_msgpack(body)} | ENVELOPE))

    def make(self, generator, number):
        if number < 2:  # the long prompts
            return ["decoder", "encoder"][number], large_entry(-1)
        name = generator.choice(["decoder", "decoder", *self._bodies])
        return name, entry(generator, self._bodies[name], ENVELOPE)

    def feed(self, case):
        name, fields = case
        request = checked_request(fields)
        if name != "decoder":
            self._frontends[name].process_inputs(
                request, self._infos[name], seed=1, priority=0, arrival_ms=1, progress=[]
            )
            return
        self._engine.add("a", request)
        while self._engine.has_work:
            for _, result in self._engine.step():
                encode_result(result, as_json=b"json" in fields)
        if result.error:
            raise RequestError(result.error.code, result.error.message)
