"""Lets pydantic, and so FastAPI, validate, serialize and describe the message structs."""

import math
from typing import Any

import msgspec

from tailrace.wire.errors import RequestError

# JSON has no minus infinity.
JSON_LOWEST_LOGPROB = -9999.0


class ForPydantic:
    # A base for structs. Only pydantic calls its method, so nothing else needs pydantic installed.
    # The codec is imported on demand, because the message types must not load NumPy.
    __slots__ = ()

    @classmethod
    def __get_pydantic_core_schema__(cls: Any, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        fields = {}
        for field in msgspec.structs.fields(cls):
            schema = handler.generate_schema(field.type)
            if not field.required:
                has_factory = field.default is msgspec.NODEFAULT
                default = field.default_factory() if has_factory else field.default
                schema = core_schema.with_default_schema(schema, default=default)
            fields[field.name] = core_schema.typed_dict_field(schema, required=field.required)
        as_mapping = core_schema.typed_dict_schema(
            fields,
            cls=cls,
            extra_behavior="forbid" if cls.__struct_config__.forbid_unknown_fields else "ignore",
        )

        def validate(value: Any, validate_mapping: Any) -> Any:
            if isinstance(value, cls):
                return value
            return cls(**{name: _with_tensor(item) for name, item in validate_mapping(value).items()})

        def serialize(value: Any, serialize_mapping: Any, info: Any) -> Any:
            mapping = msgspec.structs.asdict(value)
            if info.mode_is_json():
                mapping = {name: _for_json(item) for name, item in mapping.items()}
            return serialize_mapping(mapping)

        return core_schema.no_info_wrap_validator_function(
            validate,
            as_mapping,
            ref=f"{cls.__module__}.{cls.__qualname__}",
            serialization=core_schema.wrap_serializer_function_ser_schema(
                serialize, schema=as_mapping, info_arg=True
            ),
        )


def _with_tensor(value: Any) -> Any:
    from tailrace.wire.codec import AuxBuffers, looks_like_tensor

    if not looks_like_tensor(value):
        return value
    try:
        return AuxBuffers({}, base64_text=True).tensor(value).to_numpy(copy=False)
    except RequestError as error:
        raise ValueError(error.message) from None


def _for_json(value: Any) -> Any:
    """As on the wire: a tensor's bytes in base64, and a finite number for minus infinity."""
    if isinstance(value, float):
        return JSON_LOWEST_LOGPROB if value == -math.inf else value
    if isinstance(value, list) and value and isinstance(value[0], float):
        return list(map(_for_json, value))
    if hasattr(value, "__dlpack__"):
        from tailrace.wire.codec import encode_json

        return msgspec.json.decode(encode_json(value))
    return value
