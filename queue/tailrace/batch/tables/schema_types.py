"""The Arrow types of the values that a JSON Schema allows."""

from typing import Any

import pyarrow as pa

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# A schema that refers to itself has no Arrow type, and is found by how much of it has been visited.
_MAX_DEPTH, _MAX_VISITS = 16, 10_000


def field_types(schema: dict[str, Any]) -> dict[str, Any] | None:
    """The type of each field, or None if the schema is not of objects with named fields."""
    walk = _Walk(schema)
    fields = walk.fields(walk.alternatives(schema, 0))
    return {name: _Walk(schema).type_of(options, 0) for name, options in fields.items()} or None


def value_type(schema: dict[str, Any]) -> Any:
    return _Walk(schema).type_of([schema], 0)


class _Walk:
    """A type of None stands for values that have no one type, which are kept as JSON text."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root, self._visits = root, 0

    def type_of(self, schemas: list[Any], depth: int) -> Any:
        options = [option for schema in schemas for option in self.alternatives(schema, depth)]
        names = set().union(*map(_type_names, options))
        if names == {"integer", "number"}:
            return pa.float64()
        if names == {"array"} and not any("prefixItems" in option for option in options):
            item = self.type_of([option.get("items") for option in options], depth + 1)
            return None if item is None else pa.list_(item)
        if names == {"object"} and not any(option.get("additionalProperties") for option in options):
            fields = {name: self.type_of(found, depth + 1) for name, found in self.fields(options).items()}
            return pa.struct(fields) if fields and None not in fields.values() else None
        return _SCALARS.get(names.pop()) if len(names) == 1 else None

    def fields(self, options: list[dict[str, Any]]) -> dict[str, list[Any]]:
        fields: dict[str, list[Any]] = {}
        for option in options:
            if isinstance(properties := option.get("properties"), dict):
                for name, schema in properties.items():
                    fields.setdefault(name, []).append(schema)
        return fields

    def alternatives(self, schema: Any, depth: int) -> list[dict[str, Any]]:
        """The schemas, other than null, that references and unions lead to. `{}` allows anything."""
        self._visits += 1
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._visits > _MAX_VISITS:
            return [{}]
        unions = (schema.get(name) for name in ("anyOf", "oneOf", "allOf"))
        parts = [part for union in unions if isinstance(union, list) for part in union]
        if "$ref" in schema:
            parts.append(self._referred(str(schema["$ref"])))
        found = [option for part in parts for option in self.alternatives(part, depth + 1)]
        if parts and _type_names(schema) == {"any"}:
            return found
        # Beside a type of the schema's own, parts matter only for the fields that they add.
        own = [schema] if _type_names(schema) else []
        return own + [option for option in found if "properties" in option]

    def _referred(self, reference: str) -> Any:
        target: Any = self._root if reference.startswith("#") else None
        for name in reference.split("/")[1:]:
            target = (
                target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            )
        return target


def _type_names(schema: dict[str, Any]) -> set[str]:
    given, values = schema.get("type"), [schema["const"]] if "const" in schema else schema.get("enum")
    if given is not None:
        names = set(map(str, given if isinstance(given, list) else [given]))
    elif isinstance(values, list):
        names = {_TYPE_NAMES.get(type(value), "any") for value in values}
    else:
        names = {"object" if "properties" in schema else "array" if "items" in schema else "any"}
    return names - {"null"}
