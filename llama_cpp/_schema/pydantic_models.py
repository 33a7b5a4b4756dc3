"""The schema of a Pydantic model, with what Pydantic checks and leaves out of `model_json_schema`."""

import re
from datetime import timedelta
from decimal import Decimal
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from . import formats, numbers
from .algebra import Schema
from .validation import bounds_of

_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_EXACT_DIGITS = 15  # a JSON number reaches a Decimal by way of a double
_DECIMAL_DIGITS = 28  # with more, Python rounds
_LABEL = "(?![xX][nN]--)[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_HOST = rf"(({_LABEL}\.)*(?=[A-Za-z]){_LABEL}|{formats.IPV4})"
_PORT = f"(:{numbers.bounded(0, 65535, True)})?"
_NETWORKS = {
    "ipv4network": f"{formats.IPV4}(/{numbers.bounded(0, 32, True)})?",
    "ipv6network": f"{formats.IPV6}(/{numbers.bounded(0, 128, True)})?",
}
# Pydantic's own names for formats.
_PATTERNS = {
    **_NETWORKS,
    **{name.replace("network", "interface"): pattern for name, pattern in _NETWORKS.items()},
    "ipvanyaddress": f"({formats.IPV4}|{formats.IPV6})",
    **dict.fromkeys(("ipvanynetwork", "ipvanyinterface"), f"({'|'.join(_NETWORKS.values())})"),
    "fraction": r"-?\d{1,40}(/[1-9]\d{0,40}|\.\d{1,40})?",
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}


def schema_of_model(model: Any) -> Schema:
    return dict(model.model_json_schema(schema_generator=StrictGenerator))


def _text(pattern: str, **more: Any) -> Schema:
    return {"type": "string", "pattern": f"^{pattern}$", **more}


def _zone(schema: Any) -> str:
    """The offset is the model's to leave out, unless the type has a view."""
    wanted = schema.get("tz_constraint")
    return "" if wanted == "naive" else formats.OFFSET + "?" * (wanted is None)


class StrictGenerator(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> Schema:
        found = super().generate_inner(schema)
        for choice in (found, *found.get("anyOf", ())):
            if (name := choice.get("format")) in _PATTERNS and "pattern" not in choice:
                choice["pattern"] = f"^{_PATTERNS[name]}$"
        return found

    def str_schema(self, schema: Any) -> Schema:
        found = super().str_schema(schema)
        # To Pydantic, é is a character of a word. Its digits of other scripts are of no use to a model.
        if re.search(r"\\[wWDSb]", found.get("pattern", "")):
            found["pattern"] = "(?u)" + found["pattern"]
        return found

    def decimal_schema(self, schema: Any) -> Schema:
        limits = {keyword: float(schema[key]) for key, keyword in _BOUNDS.items() if schema.get(key) is not None}
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is not None and places is not None:
            size = 10.0 ** min(digits - places, _DECIMAL_DIGITS)
            limits["exclusiveMaximum"] = min(size, limits.get("exclusiveMaximum", size))
            limits["exclusiveMinimum"] = max(-size, limits.get("exclusiveMinimum", -size))
        steps = [float(step) for step in (schema.get("multiple_of"), places is not None and 10**-places) if step]
        number: Schema = {"type": "number", **limits, "allOf": [{"multipleOf": step} for step in steps]}
        if schema.get("multiple_of") is not None:
            size = 10 ** (_EXACT_DIGITS + min(int(Decimal(str(schema["multiple_of"])).as_tuple().exponent), 0))
            number["allOf"].append({"exclusiveMinimum": -size, "exclusiveMaximum": size})
            return number
        checks = "" if places is None else rf"(?!.*\.\d{{{places + 1}}})"
        checks += "" if digits is None or places is not None else rf"(?!-?(0\.|(?!0))(\.?\d){{{digits + 1}}})"
        text = _text(f"{checks}{numbers.bounded(*bounds_of(limits, False), False)}")
        if digits is None and places is None:
            return {"anyOf": [{"type": "number", **limits}, text]}
        if digits is not None and (places is None or digits > _EXACT_DIGITS):
            return text
        return {"anyOf": [number, text]}

    def datetime_schema(self, schema: Any) -> Schema:
        return _text(f"{formats.DATE}T{formats.TIME}{_zone(schema)}", **_unchecked(schema))

    def time_schema(self, schema: Any) -> Schema:
        return _text(formats.TIME + _zone(schema), **_unchecked(schema))

    def date_schema(self, schema: Any) -> Schema:
        return {"type": "string", "format": "date", **_unchecked(schema)}

    def timedelta_schema(self, schema: Any) -> Schema:
        lowest = schema.get("ge", schema.get("gt"))
        sign = "-?" if lowest is None or lowest < timedelta(0) else ""
        return _text(sign + formats.DURATION, **_unchecked(schema))

    def uuid_schema(self, schema: Any) -> Schema:
        return {"type": "string", "format": f"uuid{schema.get('version') or ''}"}

    def complex_schema(self, schema: Any) -> Schema:
        return _text(r"-?\d+(\.\d+)?(([+-]\d+(\.\d+)?)?j)?")

    def bytes_schema(self, schema: Any) -> Schema:
        found = super().bytes_schema(schema)
        # Their lengths are counted in bytes.
        return {**found, "pattern": r"^[\x00-\x7F]*$"} if "maxLength" in found else found

    def url_schema(self, schema: Any) -> Schema:
        names = schema.get("allowed_schemes")
        scheme = f"({'|'.join(map(re.escape, names))})" if names else "(?!file:)[a-z][a-z0-9+.-]*"
        start = "file:///" if names == ["file"] else rf"{scheme}://([\w.~%-]+(:[\w.~%-]*)?@)?{_HOST}{_PORT}([/?#]|$)"
        if not names and not schema.get("host_required"):
            start = f"({start}|file:///|(?!(https?|wss?|ftp|file):){scheme}:[^/])"
        return {**super().url_schema(schema), "pattern": f"^{start}"}

    def tagged_union_schema(self, schema: Any) -> Schema:
        """A function that picks the branch is Pydantic's to run."""
        found = super().tagged_union_schema(schema)
        return found if "discriminator" in found else {"anyOf": found["oneOf"]}

    def dict_schema(self, schema: Any) -> Schema:
        found = super().dict_schema(schema)
        if "patternProperties" in found:
            found["additionalProperties"] = False
        if "keys_schema" in schema and (names := self._as_key(self.generate_inner(schema["keys_schema"]))):
            found["propertyNames"] = names
        return found

    def _as_key(self, found: Schema) -> Schema:
        """A key is a string, which Pydantic reads as the number or the boolean that it spells."""
        if "$ref" in found:
            found = self.get_schema_from_definitions(found["$ref"]) or {}
        if "anyOf" in found:
            return {"anyOf": [self._as_key(choice) for choice in found["anyOf"]]}
        if (values := found.get("enum", [found["const"]] if "const" in found else None)) is not None:
            return {"enum": [str(value).lower() if isinstance(value, bool) else str(value) for value in values]}
        if (kind := found.get("type")) in ("integer", "number"):
            return _text(str(numbers.bounded(*bounds_of(found, kind == "integer"), kind == "integer")))
        return {"enum": ["true", "false"]} if kind == "boolean" else found


def _unchecked(schema: Any) -> Schema:
    """The converter warns of these bounds, under the names that other validators give them."""
    limits = {f"format{word[0].upper()}{word[1:]}": str(schema[key]) for key, word in _BOUNDS.items() if key in schema}
    if "now_op" in schema:
        limits["formatMaximum" if schema["now_op"] == "past" else "formatMinimum"] = "now"
    return limits
