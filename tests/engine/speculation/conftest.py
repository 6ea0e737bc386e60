import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import Rig


@pytest.fixture(scope="session")
def rig(tiny_model):
    return Rig(tiny_model)


@pytest.fixture(scope="session")
def near_model(tiny_model, tmp_path_factory):
    """The tiny model with a little noise in its weights, so that it often samples the same token."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("near") / "model")
    torch.manual_seed(0)
    weights = load_file(folder / "model.safetensors")
    noisy = {name: tensor + 0.002 * torch.randn_like(tensor) for name, tensor in weights.items()}
    save_file(noisy, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
