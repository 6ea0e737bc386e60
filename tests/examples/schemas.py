"""The JSON schemas that the examples publish for the wire format."""

import json

from jsonschema import Draft202012Validator

from tests.support.workers import REPOSITORY

WIRE, NODE = REPOSITORY / "examples/wire", REPOSITORY / "examples/node"


def validator(kind):
    schema = json.loads((WIRE / f"{kind}.schema.json").read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)
