"""Measuring and decoding what a client sent."""

import asyncio
import base64
import gzip
import json
import re
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import Headers

from corral.api.core import parsing
from corral.api.core.requests import media
from corral.api.middleware import bodies
from corral.errors import InvalidRequest, TooLarge, TooSlow, UnsupportedEncoding
from corral.service.context import RequestContext

AWKWARD = st.text(st.sampled_from('a\\",[{:ué🧭'))
VALUES = st.recursive(AWKWARD, lambda inner: st.lists(inner) | st.dictionaries(AWKWARD, inner))
ENCODERS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "Deflate": lambda data: zlib.compress(data, wbits=-15),
    "zstd": bodies.zstd.compress,
}


def parse(text):
    return parsing.parse(bytearray(text), parsing.measure(text))


def walk(value):
    yield value
    if not isinstance(value, str):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from walk(each)


@given(VALUES, st.integers(1, 7))
def test_a_long_text_is_measured_without_its_strings(value, step):
    text = json.dumps(value, ensure_ascii=False).encode() + b" " * 8
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "_STEP_BYTES", step)
        shape = parsing.measure(text)
    strings = [each for each in walk(value) if isinstance(each, str)]
    assert shape.containers == len(list(walk(value))) - len(strings)
    assert shape.fields == sum(len(each) for each in walk(value) if isinstance(each, dict))
    wide = [json.dumps(each, ensure_ascii=False) for each in strings if not each.isascii()]
    assert shape.wide_bytes == sum(len(each.encode()) - 2 for each in wide)


@given(st.lists(st.sampled_from(["\ud83c", "\udf0a", "🌊", "\\", "ud83c", '"'])).map("".join))
def test_half_an_emoji_becomes_the_replacement_character(text):
    sent = json.dumps(text)
    assert parse(sent.encode()) == re.sub("[\ud800-\udfff]", "\ufffd", json.loads(sent))


def test_so_does_one_that_is_not_escaped():
    assert parse('"a\ud83c"'.encode(errors="surrogatepass")) == "a\ufffd"


@given(st.binary(min_size=1), st.integers(1, 9))
def test_base64_is_decoded_in_steps_of_any_size(data, step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(media, "_STEP_CHARACTERS", step)
        for form in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
            assert media.media_from("image", f"data:a/b;base64,{form.decode()}", "").data == data


def read(sent, encoding="", piece=999, pause=0):
    starts = iter(range(0, len(sent), piece))

    async def receive():
        await asyncio.sleep(pause)
        end = next(starts) + piece
        return {
            "type": "http.request",
            "body": sent[end - piece : end],
            "more_body": end < len(sent),
        }

    async def in_a_request():
        context = RequestContext("test")
        try:
            return await bodies.read_body(context, Headers({"content-encoding": encoding}), receive)
        finally:
            context.memory.close()

    return asyncio.run(in_a_request())


@pytest.mark.parametrize("encoding", ENCODERS)
def test_a_compressed_body_is_decoded_under_the_limit(encoding, monkeypatch):
    encode, body = ENCODERS[encoding], b"".join(b"%9d" % (n // 99) for n in range(2**17))
    assert read(encode(body) + encode(b"more"), encoding) == body + b"more"
    for damaged in (encode(body)[:-3], b"\xff" * 9):
        with pytest.raises(InvalidRequest, match=f"not valid {encoding.lower()}"):
            read(damaged, encoding)
    monkeypatch.setattr(bodies, "MOST_BODY_BYTES", len(body) - 1)
    with pytest.raises(TooLarge):
        read(encode(body), encoding)


@pytest.mark.parametrize("encoding", ["br", "gzip, gzip"])
def test_another_encoding_is_refused(encoding):
    with pytest.raises(UnsupportedEncoding, match="gzip, deflate, zstd"):
        read(b"a", encoding)


def test_a_body_that_trickles_runs_out_of_time(monkeypatch):
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.1)
    with pytest.raises(TooSlow):
        read(bytes(99), piece=1, pause=0.01)
