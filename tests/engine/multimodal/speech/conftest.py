import json
import shutil

import pytest


@pytest.fixture(scope="session")
def english_only_whisper(random_whisper, tmp_path_factory):
    folder = shutil.copytree(random_whisper, tmp_path_factory.mktemp("whisper") / "english")
    settings = json.loads((folder / "generation_config.json").read_text())
    del settings["lang_to_id"], settings["task_to_id"]
    settings |= {"is_multilingual": False, "forced_decoder_ids": [[1, settings["no_timestamps_token_id"]]]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return str(folder)
