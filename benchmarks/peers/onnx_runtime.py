"""ONNX Runtime with a mean-pooled BERT, as a target of `benchmarks.embedding`."""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from tokenizers import Tokenizer

from benchmarks.peers.channel import serve


def open_session(model: Path, int8: bool, threads: int) -> Any:
    """Attention and the norms are fused first, which a session does not do for every export."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with TemporaryDirectory() as folder:
        path = Path(folder, "fused.onnx")
        optimize_model(str(model), "bert", opt_level=0).save_model_to_file(str(path))
        if int8:
            fused, path = path, Path(folder, "int8.onnx")
            extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(fused, path, ["MatMul", "Attention"], per_channel=True, extra_options=extra)
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def embed_batch(session: Any, prompts: list[list[int]]) -> np.ndarray:
    ids, mask = np.zeros((2, len(prompts), max(map(len, prompts))), np.int64)
    for row, prompt in enumerate(prompts):
        ids[row, : len(prompt)], mask[row, : len(prompt)] = prompt, 1
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    hidden = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})[0]
    sums = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds tokenizer.json and onnx/model.onnx")
    parser.add_argument("--int8", action="store_true", help="quantize weights and activations")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--streams", type=int, default=1, help="batches at once, which divide the cores")
    parser.add_argument("--max-tokens", type=int, default=256, help="where a sentence is cut")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(options.max_tokens)
    threads = max(1, len(os.sched_getaffinity(0)) // options.streams)
    session = open_session(options.folder / "onnx/model.onnx", options.int8, threads)

    def embed(texts: list[str]) -> np.ndarray:
        prompts = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([-len(prompt) for prompt in prompts])
        parts = np.split(order, range(options.batch_size, len(order), options.batch_size))
        batches = streams.map(lambda part: embed_batch(session, [prompts[row] for row in part]), parts)
        return np.concatenate(list(batches))[np.argsort(order)]

    with ThreadPoolExecutor(options.streams) as streams:
        serve(embed)


if __name__ == "__main__":
    main()
