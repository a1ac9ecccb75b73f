import json
import re
from enum import StrEnum
from random import Random

import jsonschema
import pytest
from pydantic import BaseModel, Field

from tests.chat.random_schemas import random_arguments

PATH = "/v1/chat/completions"
ASKED = [{"role": "user", "content": "Tell me about Rex, a dog aged 3, in JSON."}]


class Kind(StrEnum):
    CAT = "cat"
    DOG = "dog"


class Pet(BaseModel):
    name: str = Field(max_length=12)
    kind: Kind
    age: int = Field(ge=0, le=30)


class Owner(BaseModel):
    pet: Pet


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def answers(starters, **body):
    """The replies that came to their own end."""
    choices = starters.post(PATH, **{"messages": ASKED, "max_tokens": 80, "seed": 1} | body)[
        "choices"
    ]
    return [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]


def test_the_sdk_parses_a_schema_behind_references(starters):
    reply = starters.openai.chat.completions.parse(
        model="chat", messages=ASKED, response_format=Owner, temperature=0
    )
    assert reply.choices[0].message.parsed.pet.name == "Rex"


def test_replies_that_finish_are_valid_for_generated_schemas(starters):
    finished = 0
    for seed in range(12):
        schema, _ = random_arguments(Random(seed), narrow=True)
        asked = {"response_format": schema_format(schema), "n": 3}
        for text in answers(starters, **asked, temperature=1.5):
            jsonschema.validate(json.loads(text), schema)
            finished += 1
    assert finished > 18


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*\}"),
        ({"json_schema": {"type": "boolean"}}, "true|false"),
        ({"grammar": 'root ::= item ("," item)?\nitem ::= [a-c] "é"'}, "[a-c]é(,[a-c]é)?"),
        ({"regex": r"\d{2}/\d{2}"}, r"\d\d/\d\d"),
        ({"choices": ["a.b (c)", "<|im_end|>", "x|y"]}, r"a\.b \(c\)|<\|im_end\|>|x\|y"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_every_kind_of_format_holds_in_chat_and_in_completions(starters, asked, pattern):
    asked = asked | {"logit_bias": [["}", 6]]}  # or a free object may outrun the limit
    texts = answers(starters, **asked, n=4)
    completed = starters.post("/v1/completions", prompt="Rex:", max_tokens=80, seed=1, n=4, **asked)
    more = [choice["text"] for choice in completed["choices"] if choice["finish_reason"] == "stop"]
    assert texts
    assert more
    assert all(re.fullmatch(pattern, text) for text in texts + more)


def test_a_format_goes_on_from_a_prefill_or_refuses_it(starters):
    def body(prefill):
        messages = [*ASKED, {"role": "assistant", "content": prefill}]
        return {"messages": messages, "response_format": schema_format(Pet.model_json_schema())}

    (rest,) = answers(starters, **body('{"name": "Fi'))
    assert Pet.model_validate_json('{"name": "Fi' + rest).name.startswith("Fi")
    assert "does not fit" in starters.refusal(PATH, **body("Sure!"))["message"]


def test_a_cut_reply_says_so(starters):
    body = {"messages": ASKED, "response_format": schema_format(Pet.model_json_schema())}
    assert starters.post(PATH, **body, max_tokens=3)["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"not": {"type": "null"}}}}, "not"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "oneOf"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"type": "string", "pattern": "(?=a)b"}, "pattern"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "#/properties/a"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "circle"),
        (
            {"items": {"$ref": "#/$defs/b"}, "$defs": {"b": {"anyOf": [{"$ref": "#/items"}]}}},
            "circle",
        ),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_keyword(starters, schema, keyword):
    error = starters.refusal(
        PATH, messages=ASKED, response_format=schema_format(schema), stream=True
    )
    assert error["param"] == "response_format"
    assert keyword in error["message"]


@pytest.mark.parametrize(
    ("asked", "param"),
    [
        ({"grammar": "root ::= (missing"}, "grammar"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"regex": "(a"}, "regex"),
        ({"regex": "a", "choices": ["a"]}, "choices"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
    ],
)
def test_a_broken_format_is_a_400(starters, asked, param):
    assert starters.refusal(PATH, messages=ASKED, **asked)["param"] == param


def test_a_format_that_fails_midway_is_an_error_and_no_clean_stop(starters):
    body = {"messages": ASKED, "regex": "1 2", "logit_bias": [[" ", False]]}
    assert "No token is left" in starters.refusal(PATH, **body)["message"]
    assert (
        '"error"' in starters.http.post(PATH, json=body | {"stream": True}).text.split("\n\n")[-2]
    )
