import pytest


@pytest.fixture
def workload_file(tmp_path):
    """Two requests: 7 prompt tokens and 11 output tokens in all."""
    path = tmp_path / "two.jsonl"
    path.write_text(
        '{"prompt_token_ids": [50, 60, 70], "max_tokens": 5}\n\n'
        '{"prompt_token_ids": [80, 90, 100, 110], "max_tokens": 6}\n'
    )
    return str(path)
