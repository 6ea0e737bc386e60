"""Closes each object of a JSON Schema that lists its properties, so that a model cannot invent keys.

Where several schemas describe one object, as with `allOf`, each must still admit the keys of the others.
"""

from collections import defaultdict
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_OPENERS = ("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames")
_MOST_STEPS = 200_000


def close_objects(root: Schema, nodes: list[Schema]) -> None:
    """`nodes` are all the subschemas of `root`."""
    keys = _Keys(root)
    for node in nodes:
        conjuncts = [[node]] if node.keys() & {"properties", "required", "items", *_OPENERS} else []
        if len(conjuncts) + len(others := _conjuncts(node, root)) > 1:
            keys.share(conjuncts + list(map(keys.reached_from, others)))
    for node in nodes:
        if isinstance(node.get("properties"), dict) and not node.keys() & _OPENERS:
            names = _names(node) | keys.shared[id(node)]
            fewest = node.get("minProperties")
            if id(node) not in keys.opened and not (isinstance(fewest, int) and fewest > len(names)):
                node["properties"] = dict.fromkeys(names, True) | node["properties"]
                node["additionalProperties"] = False


def resolve(reference: object, root: Schema) -> Any:
    """What a JSON pointer within the schema refers to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and int(step) < len(node) else None
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


class _Keys:
    """The keys that each subschema must admit for the sake of others, by the subschema's identity."""

    def __init__(self, root: Schema) -> None:
        self.shared: defaultdict[int, dict[str, None]] = defaultdict(dict)
        self.opened: set[int] = set()
        self._root, self._steps = root, 0
        self._compared: set[tuple[int, int]] = set()

    def reached_from(self, alternatives: list[Any]) -> list[Schema]:
        """The given schemas, and all that they bring to bear on the same value, as through `$ref`."""
        reached: dict[int, Schema] = {}
        unseen = list(alternatives)
        while unseen:
            self._step()
            if isinstance(node := unseen.pop(), dict) and id(node) not in reached:
                reached[id(node)] = node
                unseen += [each for conjunct in _conjuncts(node, self._root) for each in conjunct]
        return list(reached.values())

    def share(self, groups: list[list[Schema]]) -> None:
        """Let schemas of different groups admit each other's keys, since both may apply to one value."""
        for number, group in enumerate(groups):
            for earlier in groups[:number]:
                self._step()
                for one, other in ((one, other) for one in group for other in earlier):
                    self._step()
                    if one is not other and (id(one), id(other)) not in self._compared:
                        self._compared.add((id(one), id(other)))
                        self._join(one, other)

    def _join(self, one: Schema, other: Schema) -> None:
        for giver, taker in (one, other), (other, one):
            if "properties" in taker:
                self._step(len(names := _names(giver)))
                self.shared[id(taker)] |= names
                if any(giver.get(key, False) is not False for key in _OPENERS):
                    self.opened.add(id(taker))
        ours, theirs = _children(one), _children(other)
        for name in ours.keys() & theirs.keys():
            self.share([self.reached_from([ours[name]]), self.reached_from([theirs[name]])])

    def _step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > _MOST_STEPS:
            raise ValueError("it is too complex: too many of its schemas describe the same values")


def _conjuncts(node: Schema, root: Schema) -> list[list[Any]]:
    """The lists of alternatives that apply to the same value as `node` does."""
    conjuncts = [[each] for each in node["allOf"]] if isinstance(node.get("allOf"), list) else []
    conjuncts += [node[key] for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)]
    conjuncts += [[node[key]] for key in ("then", "else") if key in node]
    if isinstance(node.get("dependentSchemas"), dict):
        conjuncts.append(list(node["dependentSchemas"].values()))
    if "$ref" in node:
        conjuncts.append([resolve(node["$ref"], root)])
    return conjuncts


def _names(node: Schema) -> dict[str, None]:
    listed = (node.get(key) for key in ("properties", "required"))
    return {str(name): None for names in listed if isinstance(names, dict | list) for name in names}


def _children(node: Schema) -> dict[str | None, Any]:
    """The schemas of an object's properties by name, and of an array's items under None."""
    children: dict[str | None, Any] = {None: node["items"]} if "items" in node else {}
    return children | node["properties"] if isinstance(node.get("properties"), dict) else children
