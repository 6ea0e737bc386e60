"""Qwen3-VL's images and videos, through OpenAI's client and in a batch file."""

import base64
import json

import pytest

from tests.support.gateway import checked
from tests.support.images import chat, data_url, file_of, noise, url_part
from tests.support.qwen_vl import IMAGE_ID, VIDEO_ID, clip, save_random_qwen_vl
from tests.support.workers import WorkerProcess

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 8, "logit_bias": {IMAGE_ID: -100, VIDEO_ID: -100}}


def test_the_gateway_and_a_batch_give_the_queues_answer(site, client, batch, direct, tmp_path):
    folder = save_random_qwen_vl(tmp_path / "qwen", "qwen3_vl")
    pictures, video = [noise(1), noise(2, 20, 90)], clip(3, frames=4, columns=3, rows=2)
    frames = ",".join(base64.b64encode(file_of(frame, "JPEG")).decode() for frame in video.frames)
    video_url = {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}
    messages = chat(*(url_part(data_url(each)) for each in pictures), video_url, "What?")
    native = {"type": "video", "video": [file_of(frame, "JPEG") for frame in video.frames]}
    with WorkerProcess(site.url, str(folder), queue="qwen", device="cpu") as worker:
        worker.wait_until_ready()
        expected = direct("qwen", messages=chat(*pictures, native, "What?"), sampling=GREEDY)
        assert expected.text != direct("qwen", messages=chat(*pictures, "What?"), sampling=GREEDY).text

        response = checked(client.chat.completions.create(model="qwen", messages=messages, **GREEDY))
        assert response.choices[0].message.content == expected.text
        assert response.usage.prompt_tokens == expected.usage.prompt_tokens

        line = json.dumps({"custom_id": "row", "body": {"messages": messages} | GREEDY})
        [row] = batch(line + "\n", "--queue=qwen").rows
        assert row["response"]["body"]["choices"][0]["message"]["content"] == expected.text
