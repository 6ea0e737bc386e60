"""docs/configuration.md lists exactly the options of the worker and the gateway, with their real defaults."""

import re
from pathlib import Path

import pytest

from tailrace.cli import build_app

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
WORDS = {"unset": None, "on": True, "off": False}
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}

pytestmark = pytest.mark.parametrize("command", ["worker", "gateway"])


def documented_options(command):
    """Each table row under the command's heading, as its flag and its default."""
    section = PAGE.read_text().split(f"\n## {command.title()}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(--[\w-]+)` \| (.+?) \|", section, re.MULTILINE)
    return [(flag, parse_default(cell)) for flag, cell in rows]


def parse_default(cell):
    if cell in WORDS:
        return WORDS[cell]
    if cell.startswith("`"):
        return cell.strip("`")
    number, _, unit = cell.replace(",", "").partition(" ")
    return float(number) * UNITS[unit]


def real_options(command):
    return [option for option in build_app()[command].assemble_argument_collection() if option.show]


def test_every_option_is_listed_once_with_its_default(command):
    documented = documented_options(command)
    real = {option.name: option.field_info.default for option in real_options(command)}
    assert sorted(flag for flag, _ in documented) == sorted(real)
    for flag, default in documented:
        expected = None if real[flag] == () else real[flag]
        assert default == expected, flag
        assert isinstance(default, bool) == isinstance(expected, bool), flag


def test_an_environment_variable_sets_each_option_as_its_flag_does(command, monkeypatch):
    app = build_app()

    def parsed(*arguments):
        return app.parse_args([command, *arguments], exit_on_error=False)[1].arguments

    unchanged = parsed()
    for option in real_options(command):
        default = option.field_info.default
        if option.hint in (bool, bool | None):
            text, argument = ("false", option.negatives[0]) if default else ("true", option.name)
        else:
            text = another_value(option)
            argument = f"{option.name}={text}"
        by_flag = parsed(argument)
        with monkeypatch.context() as patch:
            patch.setenv("TAILRACE_" + option.name[2:].replace("-", "_").upper(), text)
            assert parsed() == by_flag != unchanged, option.name


def another_value(option):
    """A valid value that is not the default."""
    if choices := option.get_choices():
        return next(choice for choice in choices if choice != option.field_info.default)
    return {"--lora": "name=folder"}.get(option.name, "0.5" if option.name.endswith("-fraction") else "3")
