"""scripts/compose, with a `docker` that only prints its arguments."""

import os
import re
import shutil
import stat
import subprocess

import pytest

from tests.support.workers import REPOSITORY

SECRETS = ("REDIS_PASSWORD", "GATEWAY_API_KEY")


@pytest.fixture
def compose(tmp_path):
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(REPOSITORY / "scripts/compose", tmp_path / "scripts")
    (tmp_path / "docker").write_text('#!/bin/sh\necho "$PWD" "$@"\n')
    (tmp_path / "docker").chmod(0o755)

    def run(**variables):
        variables["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run([script, "up", "-d"], env=variables, capture_output=True, text=True, umask=0o22)
        assert done.stdout == f"{tmp_path.resolve()} compose up -d\n", done.stderr
        assert not re.search("[0-9a-f]{48}", done.stderr)

    return run


def test_secrets_are_generated_once_and_are_private(compose, tmp_path):
    compose()
    text = (tmp_path / ".env").read_text()
    match = re.fullmatch("REDIS_PASSWORD=([0-9a-f]{48})\nGATEWAY_API_KEY=([0-9a-f]{48})\n", text)
    assert match[1] != match[2]
    assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600
    compose()
    assert (tmp_path / ".env").read_text() == text


@pytest.mark.parametrize(
    "line", ["{}=a1\n", "export {}='a1'\n", '{} = "a1"\r\n', "{}: a1\n", "{0}=\n{0}=a1\n"]
)
def test_secrets_in_the_file_are_kept(compose, tmp_path, line):
    given = "".join(map(line.format, SECRETS)).encode()
    (tmp_path / ".env").write_bytes(given)
    compose()
    assert (tmp_path / ".env").read_bytes() == given


def test_secrets_in_the_shell_are_not_written_down(compose, tmp_path):
    compose(**dict.fromkeys(SECRETS, "a1"))
    assert not (tmp_path / ".env").exists()


@pytest.mark.parametrize(
    "line", ["HF_TOKEN=x", "# GATEWAY_API_KEY=x", "GATEWAY_API_KEY=", 'GATEWAY_API_KEY=""']
)
def test_a_missing_secret_is_added_to_the_users_file(compose, tmp_path, line):
    given = f"REDIS_PASSWORD=a1\n{line}"
    (tmp_path / ".env").write_text(given)
    (tmp_path / ".env").chmod(0o644)
    compose()
    assert re.fullmatch(given + "\nGATEWAY_API_KEY=[0-9a-f]{48}\n", (tmp_path / ".env").read_text())
    assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600
