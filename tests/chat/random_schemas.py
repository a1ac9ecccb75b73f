"""Seeded JSON schemas, each with a value that it allows."""

_CHARACTERS = "ab1 \n\t\"'\\{}[]<>/,:=()é🧭"
_KEYS = ["city", "city_id", "n", "file.path", "tags", "änderung", "null", "type"]

NARROW = [
    {"type": "string", "pattern": "^[a-c]{2,4}-[0-9]$"},
    {"type": "string", "pattern": "b+"},
    {"type": "string", "format": "date"},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "maxLength": 65536},
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 40, "multipleOf": 3},
    {"type": "array", "items": {"enum": ["a", 1, None]}, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": "x"}], "items": False},
    {"type": "object", "additionalProperties": {"type": "boolean"}},
    {"type": ["string", "integer"]},
    {"type": ["string", "null"], "enum": ["a", None]},
    {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "array", "maxItems": 1}]},
    {"oneOf": [{"type": "null"}, {"type": "integer"}]},
    {"allOf": [{"type": "integer", "minimum": 2}, {"maximum": 4}]},
    {"$ref": "#/$defs/tree"},
    {"enum": ["up", "", 12, True, None, ["a"]]},
    {"anyOf": [{"const": "up"}, {"const": "1"}, {"type": "integer", "minimum": 2}]},
    {"oneOf": [{"const": "up"}, {"enum": ["b", ""]}]},
    {"oneOf": [{"type": "string"}, {"type": "array", "maxItems": 1}]},
    {"type": "string", "pattern": "^[ab]+?$", "minLength": 2, "maxLength": 3},
    {"type": "object"},
    {},
]
"""Schemas for which no value is drawn."""

_TREE = {
    "type": "object",
    "properties": {"leaf": {"enum": ["oak", "elm"]}, "next": {"$ref": "#/$defs/tree"}},
    "required": ["leaf"],
}


def random_arguments(random, narrow=False):
    """An object's schema and a value. With `narrow`, only the schema is of use."""
    definitions = {"tree": _TREE}
    schema, value = _object(random, definitions, 0, narrow)
    return schema | {"$defs": definitions}, value


def random_text(random):
    return "".join(random.choices(_CHARACTERS, k=random.randint(0, 12)))


def _object(random, definitions, depth, narrow):
    keys = random.sample(_KEYS, random.randint(1 if depth else 0, 4))
    drawn = {key: _value(random, definitions, depth + 1, narrow) for key in keys}
    required = [key for key in keys if random.random() < 0.5]
    schema = {"type": "object", "properties": {k: drawn[k][0] for k in keys}, "required": required}
    return schema, {k: drawn[k][1] for k in keys if k in required or random.random() < 0.5}


def _value(random, definitions, depth, narrow):
    if narrow and random.random() < 0.4:
        return random.choice(NARROW), None
    kinds = ["text", "text", "nullable", "enum", "integer", "number", "boolean"]
    match random.choice(kinds + ["array", "object", "reference"] * (depth < 3)):
        case "text":
            return {"type": "string"}, random_text(random)
        case "nullable":
            schema = {"anyOf": [{"type": "string"}, {"type": "null"}]}
            return schema, random.choice([None, "nu", "null and void", random_text(random)])
        case "enum":
            return {"enum": ["up", "upper", "12"]}, random.choice(["up", "upper", "12"])
        case "integer":
            return {"type": "integer"}, random.randint(-500, 500)
        case "number":
            return {"type": "number"}, random.choice([0.5, -12.25, 1e-7, 3])
        case "boolean":
            return {"type": "boolean"}, random.random() < 0.5
        case "array":
            schema, value = _value(random, definitions, depth + 1, narrow)
            return {"type": "array", "items": schema}, [value] * random.randint(0, 2)
        case "object":
            return _object(random, definitions, depth, narrow)
    schema, value = _value(random, definitions, depth + 1, narrow)
    definitions[name := f"d{len(definitions)}"] = schema
    return {"$ref": f"#/$defs/{name}"}, value
