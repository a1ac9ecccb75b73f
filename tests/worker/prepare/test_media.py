import io
import struct
import zlib
from contextlib import nullcontext
from itertools import count

import numpy as np
import pytest
from PIL import ExifTags, Image

from corral.backends.llama.model import Model
from corral.backends.llama.projector import Projector
from corral.engine.generate import media as engine_media
from corral.engine.generate.media import MediaEncoder
from corral.protocol import Load, Media
from corral.worker.prepare import media, pictures
from corral.worker.prepare.media import MediaReader
from corral.worker.prepare.pictures import open_picture
from tests.tiny_projectors import file_of, noise, write_pair

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    model, projector = sorted(write_pair(tmp_path_factory.mktemp("eyes"), "gemma3").iterdir())
    spec = Load(str(model), projector=str(projector))
    return Projector(Model(spec), spec, 1, pauses=True)


def tile(reader, seed, caller="", scope=""):
    (span,) = reader.cells(Media("image", noise(seed), "image"), caller, scope).spans
    return span.media


def encode(encoder, tile, shared=False):
    """How many steps it takes."""
    return next(
        steps for steps in count(1) if encoder.begin_step(shared=shared) or encoder.ready(tile)
    )


def test_a_picture_is_found_only_in_the_scope_that_sent_it(projector):
    reader = MediaReader(projector, 512)
    scopes = ["ann", "bob", None, None, "ann"]
    *apart, again = [tile(reader, 0, scope=scope).chunk for scope in scopes]
    assert len(set(apart)) == 4
    assert again is apart[0]


def test_the_caller_with_most_pictures_loses_its_least_recent(projector):
    reader = MediaReader(projector, 512, 3 * media._LEAST_REMEMBERED_BYTES)
    his = tile(reader, 0, "bob", "bob").chunk
    hers = [tile(reader, seed, "ann", "ann").chunk for seed in range(5)]
    assert tile(reader, 0, "bob", "bob").chunk is his
    assert tile(reader, 3, "ann", "ann").chunk is hers[3]
    assert tile(reader, 2, "ann", "ann").chunk is not hers[2]


def test_a_caller_keeps_few_pixels_and_the_rest_are_read_again(projector, monkeypatch):
    monkeypatch.setattr(media, "_UNENCODED_CELLS", 1)
    reader, encoder = MediaReader(projector, 512), MediaEncoder(projector, nullcontext())
    tiles = [tile(reader, 0, caller, None) for caller in ("ann", "ann", "bob")]
    assert [bool(each.medium.pixels) for each in tiles] == [True, False, True]
    for each in tiles:
        encode(encoder, each)
        assert np.array_equal(each.chunk.rows, tiles[0].chunk.rows)
        assert not each.medium.pixels


def test_an_encoding_stops_for_the_steps_of_others_and_comes_out_the_same(projector, monkeypatch):
    reader, encoder = MediaReader(projector, 512), MediaEncoder(projector, nullcontext())
    whole, abandoned, sliced = (tile(reader, seed, scope=None) for seed in (0, 1, 0))
    encode(encoder, whole)
    clock = count(step=0.6 * engine_media.STREAMING_SECONDS)
    monkeypatch.setattr(engine_media, "time", type("", (), {"perf_counter": clock.__next__}))
    encoder.begin_step(shared=False)
    assert not encoder.ready(abandoned)
    assert encode(encoder, sliced) > 4
    assert np.array_equal(sliced.chunk.rows, whole.chunk.rows)


def test_an_encoding_stops_sooner_where_others_may_be_waiting(projector, monkeypatch):
    reader, encoder = MediaReader(projector, 512), MediaEncoder(projector, nullcontext())
    clock = count(step=0.15 * engine_media.STREAMING_SECONDS)
    monkeypatch.setattr(engine_media, "time", type("", (), {"perf_counter": clock.__next__}))
    alone, shared = (encode(encoder, tile(reader, 0, scope=None), each) for each in (False, True))
    assert shared > alone


PICTURE = Image.open(io.BytesIO(noise(0))).convert("RGB")
SIDEWAYS = Image.Exif()
SIDEWAYS[ExifTags.Base.Orientation] = 6
DAMAGED_EXIF = {
    "zeroes": bytes(24),
    "cut": SIDEWAYS.tobytes()[6:12],
    "no directory": b"II*\0\xff\xff\xff\x7f" + bytes(16),
    "endless directory": b"II*\0\x08\0\0\0\xff\xff" + bytes(14),
}


def png_chunk(kind, data, damage=0):
    return (
        struct.pack(">I", len(data)) + kind + data + (zlib.crc32(kind + data) ^ damage).to_bytes(4)
    )


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG", "AVIF"])
@pytest.mark.parametrize("damaged", DAMAGED_EXIF.values(), ids=DAMAGED_EXIF)
def test_damaged_exif_is_passed_over(kind, damaged):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "A maker with a long name"
    block = exif.tobytes()[6:]
    sound = file_of(PICTURE, kind, exif=exif)
    file = sound.replace(block, damaged.ljust(len(block), b"\0"))
    if kind == "PNG":
        file = sound.replace(png_chunk(b"eXIf", block), png_chunk(b"eXIf", damaged))
    assert file != sound
    assert open_picture(file) == open_picture(sound)


@pytest.mark.parametrize(
    "chunk",
    [
        png_chunk(b"tEXt", b"a\0b", damage=1),
        png_chunk(b"iCCP", b"name\0\x07"),
        png_chunk(b"pHYs", b"\0"),
        png_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))),
    ],
    ids=lambda chunk: chunk[4:8].decode(),
)
@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
def test_a_damaged_chunk_costs_a_png_neither_its_pixels_nor_its_orientation(chunk, at):
    sound = file_of(PICTURE, exif=SIDEWAYS)
    assert open_picture(sound[:at] + chunk + sound[at:]) == PICTURE.rotate(-90, expand=True)


@pytest.mark.parametrize("segment", [b"\xe0\0\x07JFIF\0", b"\xee\0\x07Adobe"], ids=str)
def test_a_jpeg_with_a_cut_segment_is_read(segment):
    sound = file_of(PICTURE, "JPEG")
    assert open_picture(sound[:2] + b"\xff" + segment + sound[2:]) == open_picture(sound)


@pytest.mark.parametrize("size", [(301, 217), (90, 333), (64, 48)], ids=str)
def test_shrinking_strip_by_strip_leaves_no_seams(monkeypatch, size):
    monkeypatch.setattr(pictures, "_LONGEST_SIDE", 100)
    monkeypatch.setattr(pictures, "_STRIP_PIXELS", 1000)
    source = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    shrunk = open_picture(file_of(source))
    assert max(shrunk.size) == min(max(size), 100)
    assert np.abs(np.int16(shrunk) - np.int16(source.resize(shrunk.size))).max() <= 1
