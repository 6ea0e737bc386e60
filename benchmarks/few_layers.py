"""Saves a stand-in for a published model: its width and vocabulary, a few layers, and random weights."""

from pathlib import Path

import torch

from benchmarks.architectures import ARCHITECTURES
from benchmarks.command_line import run_command
from benchmarks.random_weights import make_tokenizer, save_random_model
from tailrace import TailraceError


def save(name: str, folder: Path) -> None:
    """Save a few layers of a published model with random bfloat16 weights, to time them. They write nonsense.

    Parameters
    ----------
    name
        A model in benchmarks/architectures.py, such as qwen3-30b-a3b or qwen3.5-4b.
    folder
        A folder that is empty or does not exist yet.
    """
    if name not in ARCHITECTURES:
        raise TailraceError(f"there is no model {name!r}; choose from {', '.join(ARCHITECTURES)}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise TailraceError(f"{folder} is not empty; give a new folder")
    except OSError as error:
        raise TailraceError(f"cannot write {folder}: {error.strerror}") from error
    end = ARCHITECTURES[name]["vocab_size"] - 1
    settings = ARCHITECTURES[name] | {"bos_token_id": end, "eos_token_id": end, "pad_token_id": None}
    save_random_model(torch.device("cpu"), folder, "AutoModelForCausalLM", settings)
    make_tokenizer(end + 1).save_pretrained(folder)
    gigabytes = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e9
    print(f"{folder}: a few layers of {name} with random weights, {gigabytes:.2f} GB")


if __name__ == "__main__":
    run_command(save)
