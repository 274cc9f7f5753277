"""The JSON Schema of a spec as it is written, with every shorthand that the loader takes."""

from typing import Any

from pydantic.json_schema import JsonSchemaValue
from pydantic_core import core_schema

from robaudit.spec.audit import Spec
from robaudit.spec.base import NUMBER
from robaudit.spec.descriptions import DescribedSchema

_WRITTEN_NUMBER = {"type": "string", "pattern": f"^{NUMBER.pattern}$"}
_NUMBER = {"anyOf": [{"type": "number"}, _WRITTEN_NUMBER]}
_NUMBERS = {"type": "array", "items": _NUMBER}
_SHORTHANDS: dict[str, list[Any]] = {
    "parse_number": [_WRITTEN_NUMBER],
    "_parse_integer": [_WRITTEN_NUMBER],
    "_as_text": [{"type": "number"}],
    "_spelled": [{"type": ["boolean", "null"]}],
    "_square": [_NUMBER],
    "_as_axis": [_NUMBER],
    "_from_pair": [_NUMBERS],
    "_parse_range": [_NUMBERS],
    "<lambda>": [{"type": ["string", "boolean"]}],
    "_expand_shorthand": [_NUMBER, _NUMBERS],
}
"""By the name of the validator that expands them."""
_TAKE_A_CLASS_NAME = (
    ("DecisionSpec", "positive"),
    ("Success", "target"),
    ("Backdoor", "base_class"),
    ("Backdoor", "target_class"),
)
_LIMITS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


class _AsWritten(DescribedSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Pydantic keeps its own names for the limits of a number that has a validator."""
        return {_LIMITS.get(key, key): value for key, value in super().generate_inner(schema).items()}

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        full = super().function_before_schema(schema)
        name = getattr(schema["function"]["function"], "__name__", "")
        short = [full.get("items", {})] if name == "_as_list" else _SHORTHANDS.get(name, [])
        return {"anyOf": [full, *short]} if short else full

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}


def spec_schema() -> dict[str, Any]:
    schema = Spec.model_json_schema(schema_generator=_AsWritten)
    schema["$defs"]["PipelineSpec"]["required"].remove("input")  # A manifest or a language model has its own.
    for model, key in _TAKE_A_CLASS_NAME:
        keys = schema["$defs"][model]["properties"]
        keys[key] = {"description": keys[key]["description"], "anyOf": [keys[key], {"type": "string"}]}
    schema["properties"]["pipelines"] = {
        "description": "A zoo: in place of `pipeline`, a map from names to pipelines.",
        "type": "object",
        "additionalProperties": {"$ref": "#/$defs/PipelineSpec"},
    }
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "robaudit spec"}
