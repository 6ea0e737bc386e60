"""The sdist, the wheel built from it, and that wheel beside nothing but the dependencies that it declares.

Every other test imports the source tree with all extras installed, so it would miss a file left out of the
wheel, or an import that `pyproject.toml` does not provide for.
"""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.workers import REPOSITORY

PACKAGES = ["queue/tailrace", "engine/tailrace_engine", "kernels/tailrace_kernels", "worker/tailrace_worker"]


def build(kind, source, folder):
    program = f"import sys, hatchling.build as backend; backend.build_{kind}(sys.argv[1])"
    subprocess.run([sys.executable, "-I", "-c", program, folder], cwd=source, check=True)
    [archive] = folder.iterdir()
    return archive


@pytest.fixture(scope="module")
def unpacked_sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    with tarfile.open(build("sdist", REPOSITORY, tmp_path_factory.mktemp("sdist"))) as sdist:
        for member in sdist:  # `extractall` warns without `filter`, which Debian 12's Python lacks.
            path = folder.joinpath(*Path(member.name).parts[1:])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(sdist.extractfile(member).read())
    return folder


@pytest.fixture(scope="module")
def wheel(unpacked_sdist, tmp_path_factory):
    with zipfile.ZipFile(build("wheel", unpacked_sdist, tmp_path_factory.mktemp("wheel"))) as archive:
        yield archive


def dependencies_of(distribution, extras=()):
    for requirement in map(Requirement, distribution.requires or []):
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in ["", *extras]):
            dependency = metadata.distribution(requirement.name)
            yield dependency
            yield from dependencies_of(dependency, requirement.extras)


class Installation:
    """A new virtual environment. Dependencies are links to this one's, so that no network is needed."""

    def __init__(self, folder, wheel, extras=()):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        wheel.extractall(self.packages)
        [self.project] = metadata.distributions(path=[str(self.packages)])
        links = {
            file.parts[0]: dependency.locate_file(file.parts[0])
            for dependency in dependencies_of(self.project, extras)
            for file in dependency.files
        }
        for name in links.keys() - {"..", "__pycache__"}:
            (self.packages / name).symlink_to(links[name])

    def python(self, program, *arguments):
        command = [self.folder / "bin/python", "-I", "-c", program, *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def tailrace(self, *arguments):
        script = self.project.entry_points.select(group="console_scripts")["tailrace"]
        return self.python(
            f"import {script.module} as cli; raise SystemExit(cli.{script.attr}())", *arguments
        )


@pytest.fixture(scope="module")
def producer(wheel, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("producer"), wheel)


def test_the_wheel_has_every_file_of_the_packages_and_no_other(wheel):
    expected = {
        path.relative_to((REPOSITORY / package).parent).as_posix()
        for package in PACKAGES
        for path in (REPOSITORY / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    assert {f"{Path(package).name}/py.typed" for package in PACKAGES} <= expected


def test_the_sdist_has_only_the_packages_and_their_documentation(unpacked_sdist):
    folders = {path.name for path in unpacked_sdist.iterdir() if path.is_dir()}
    assert folders == {"docs", *(Path(package).parts[0] for package in PACKAGES)}


def test_a_producer_gets_no_model_library(producer):
    assert not {"torch", "transformers", "numba"} & {path.name for path in producer.packages.iterdir()}
    assert "No module named 'torch'" in producer.python("import torch").stderr


def test_a_producer_submits_from_python_and_from_the_command_line(producer, redis_url):
    program = "import sys, tailrace; from tailrace import *\nwith Client(sys.argv[1]) as c: c.submit('Hi')"
    from_python = producer.python(program, redis_url)
    assert from_python.returncode == 0, from_python.stderr
    from_shell = producer.tailrace("submit", "Hi", "--redis", redis_url)
    assert from_shell.returncode == 0, from_shell.stderr
    assert "2 waiting" in producer.tailrace("status", "--redis", redis_url).stdout


def test_a_producer_has_the_batch_command(producer):
    answer = producer.tailrace("batch", "--help")
    assert answer.returncode == 0, answer.stderr
    assert "--max-in-flight" in answer.stdout


@pytest.mark.parametrize(
    ("command", "extra"), [("worker", "worker"), ("run", "worker"), ("gateway", "gateway")]
)
def test_a_command_that_needs_an_extra_names_it(producer, command, extra):
    answer = producer.tailrace(command)
    assert answer.returncode == 1
    [line] = answer.stderr.splitlines()
    assert f"[{extra}]" in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extras", "folders"),
    [
        (["gateway"], ("tailrace/gateway/",)),
        (["worker", "tracing"], ("tailrace_worker/", "tailrace_engine/", "tailrace_kernels/cpu/")),
    ],
)
def test_extras_provide_for_every_module_of_their_part(wheel, tmp_path, extras, folders):
    modules = [
        name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for name in wheel.namelist()
        if name.startswith(folders) and name.endswith(".py")
    ]
    assert modules
    answer = Installation(tmp_path, wheel, extras).python(f"import {', '.join(modules)}")
    assert answer.returncode == 0, answer.stderr


@pytest.mark.slow
def test_a_checkout_that_was_never_installed_runs_and_has_the_version_of_the_wheel(
    wheel, tmp_path, tiny_model
):
    checkout = Installation(tmp_path, wheel, ["worker"])
    version = checkout.project.version
    [package_metadata] = checkout.packages.glob("tailrace-*.dist-info")
    shutil.rmtree(package_metadata)
    assert checkout.python("from tailrace.cli import main; main()", "--version").stdout.strip() == version
    program = """
import sys
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.parallel.rank import shared_settings

config = EngineConfig(model=sys.argv[1], device="cpu", kernels="reference", kv_host_bytes=2**20)
Engine(config)
print(shared_settings(resolve(config.model, None, False), config)["Tailrace's version"])
"""
    answer = checkout.python(program, tiny_model)
    assert answer.stdout.strip() == version, answer.stderr
