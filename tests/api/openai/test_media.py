import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import numpy as np
import ollama
import pytest
from PIL import ExifTags, Image, ImageDraw

from corral.worker.prepare.pictures import open_picture
from tests.support import serve, serve_config
from tests.tiny_projectors import data_url, encoded, file_of, noise, tone, write_pair

CHAT = "/v1/chat/completions"
KINDS = {"tiles": "idefics3", "whole": "gemma3", "mrope": "qwen3vl_merger", "ears": "voxtral"}
SEEING = ["tiles", "whole", "mrope"]
ROUNDING = 0.003
RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


@contextmanager
def web_server(redirect_to=""):
    """Serves a picture on loopback, and keeps the paths that it was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.asked.append(self.path)
            moved = {"/moved": "/picture", "/away": f"http://{redirect_to}/picture"}.get(self.path)
            self.send_response(302 if moved else 200 if self.path == "/picture" else 404)
            self.send_header("location", moved or "")
            self.end_headers()
            self.wfile.write(noise(0))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.asked, site.host = [], f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture(scope="module")
def unlisted():
    with web_server() as site:
        yield site


@pytest.fixture(scope="module")
def listed(unlisted):
    with web_server(redirect_to=unlisted.host) as site:
        yield site


@pytest.fixture(scope="module")
def server(tmp_path_factory, listed):
    folder = tmp_path_factory.mktemp("models")
    # Threads that wait for each other make a tiny model crawl on a busy machine.
    tables = (
        f'[models.{name}]\nsource = "{write_pair(folder, kind)}"\nn_threads = 1\n'
        for name, kind in KINDS.items()
    )
    config = folder / "corral.toml"
    config.write_text(f'media_hosts = ["{listed.host}"]\n{"".join(tables)}')
    with serve("--config", config, "--kv-size", 512) as server:
        workers = server.workers
        yield server
        assert server.workers == workers, server.log


@pytest.fixture(scope="module")
def smolvlm():
    with serve("eyes=HuggingFaceTB/SmolVLM-256M-Instruct", "--ctx-size", 2048) as server:
        yield server


def image(given):
    url = given if isinstance(given, str) else data_url(given)
    return {"type": "image_url", "image_url": {"url": url}}


def audio(data):
    return {"type": "input_audio", "input_audio": {"data": encoded(data), "format": "wav"}}


def sample(model, seed):
    return audio(tone(100 + 900 * seed, 400_000)) if model == "ears" else image(noise(seed))


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def ask(server, model, *messages, **more):
    # With the tokens forced, no near tie can send two runs different ways.
    fixed = {"max_tokens": 6, "temperature": 0, "logit_bias": {"300": 100}, "logprobs": True}
    return server.post(CHAT, model=model, messages=messages, **fixed | more)


def scores(reply):
    return np.array([[t["logprob"] for t in c["logprobs"]["content"]] for c in reply["choices"]])


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def distance(reply, other):
    return np.abs(scores(reply) - scores(other)).max()


@pytest.mark.parametrize("model", KINDS)
def test_what_was_seen_before_is_reused_and_changes_nothing(server, model):
    opening = user("Look", sample(model, 1), "What is it?")
    first = ask(server, model, opening)
    turns = [opening, {"role": "assistant", "content": "Tea"}, user(sample(model, 2), "And this?")]
    through_media = first["usage"]["prompt_tokens"] - 30
    for messages in ([opening], turns, [user("Look", sample(model, 1), "Who made it?")]):
        reply = ask(server, model, *messages, n=3)
        assert cached(reply) >= through_media > 30
        assert distance(reply, ask(server, model, *messages, cache_prompt=False)) < ROUNDING


@pytest.mark.parametrize("model", KINDS)
def test_different_media_share_nothing(server, model):
    first, second = (ask(server, model, user(sample(model, seed), "?")) for seed in (3, 4))
    assert first["usage"]["prompt_tokens"] == second["usage"]["prompt_tokens"]
    assert cached(second) < 12
    assert distance(first, second) > 2 * ROUNDING


@pytest.mark.parametrize("model", KINDS)
def test_a_crowd_in_a_small_memory_gets_what_each_would_alone(server, model):
    crowd = [user("See", sample(model, 5 + at % 3), f"Question {at}") for at in range(5)]
    crowd += [user("Only words"), user(sample(model, 5), "or", sample(model, 6), "?")]

    def run(message, **more):
        return ask(server, model, message, max_tokens=200, **more)

    before = server.slots(model)["preemptions"]
    with ThreadPoolExecutor(len(crowd)) as threads:
        together = list(threads.map(lambda message: run(message, n=2), crowd))
    assert server.slots(model)["preemptions"] > before
    for message, reply in zip(crowd, together, strict=True):
        assert distance(reply, run(message, cache_prompt=False)) < ROUNDING


def halves(mode="RGB", left=RED, right=BLUE):
    picture = Image.new(mode, (32, 16), right)
    picture.paste(left, (0, 0, 16, 16))
    return picture


def sideways():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return file_of(halves().rotate(90, expand=True), "JPEG", exif=exif)


def deep_grey():
    return Image.fromarray(np.tile(np.repeat(np.uint16([0x4040, 0xC0C0]), 16), (16, 1)))


DARK, LIGHT = (64,) * 3, (192,) * 3
PICTURES = {
    "phone": (sideways(), RED, BLUE),
    "clear": (file_of(halves("RGBA", (*RED, 255), (0, 0, 0, 0))), RED, WHITE),
    "palette": (file_of(halves().quantize()), RED, BLUE),
    "clear palette": (
        file_of(halves("P", 1, 0), "GIF", palette=bytes(BLUE + RED), transparency=0),
        RED,
        WHITE,
    ),
    "webp": (file_of(halves(), "WEBP"), RED, BLUE),
    "cmyk": (file_of(halves().convert("CMYK"), "JPEG"), RED, BLUE),
    "grey": (file_of(halves("L", 64, 192), "JPEG"), DARK, LIGHT),
    "clear grey": (file_of(halves("LA", (64, 255), (0, 0))), DARK, WHITE),
    "16 bits": (file_of(deep_grey()), DARK, LIGHT),
    "16 bits, clear": (file_of(deep_grey(), transparency=0xC0C0), DARK, WHITE),
    "16 bits in TIFF": (file_of(deep_grey(), "TIFF"), DARK, LIGHT),
}


@pytest.mark.parametrize(("file", "left", "right"), PICTURES.values(), ids=PICTURES)
def test_a_picture_is_read_as_a_person_sees_it(file, left, right):
    picture = open_picture(file)
    assert (picture.mode, picture.size) == ("RGB", (32, 16))
    seen = picture.getpixel((4, 8)) + picture.getpixel((27, 8))
    assert seen == pytest.approx(left + right, abs=8)


UNREADABLE = {
    "huge": (image(file_of(Image.new("1", (8001, 8000)))), "64,000,000 pixels"),
    "vast": (image(file_of(Image.new("1", (14_000, 14_000)))), "64,000,000 pixels"),
    "long": (image(file_of(Image.new("1", (1, 65_536)))), "65,535 pixels a side"),
    "huge TIFF": (
        image(file_of(Image.new("1", (4097, 4096)), "TIFF", compression="group4")),
        "16,777,216 pixels for TIFF",
    ),
    "cut PNG": (image(noise(0)[:-200]), "truncated"),
    "cut JPEG": (image(file_of(open_picture(noise(0)), "JPEG")[:-100]), "truncated"),
    "text": (image(b"<svg></svg>"), "not one of JPEG"),
    "not base64": (image("data:image/png;base64,???"), "base64"),
    "a path": (image("file:///picture.png"), "base64"),
    "no sound": (audio(noise(0)), "not WAV"),
    "cut WAV": (audio(tone(440)[:20]), "cannot be read"),
    "no samples": (audio(tone(440, 0)), "empty"),
    "one sample": (audio(tone(440, 1)), "0.1 to 1800 seconds"),
    "hours": (audio(tone(440, 8000, rate=1)), "not 8000"),
}


@pytest.mark.parametrize(("part", "cause"), UNREADABLE.values(), ids=UNREADABLE)
def test_what_cannot_be_read_is_refused_by_name(server, part, cause):
    error = server.refusal(CHAT, messages=[user("Look", part)])
    assert error["param"] == "messages[0].content[1]"
    assert cause in error["message"]


@pytest.mark.parametrize("model", SEEING)
@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1), (3, 700)], ids=str)
def test_odd_shapes_are_seen(server, model, size):
    assert np.isfinite(scores(ask(server, model, user(image(noise(0, size)))))).all()


@pytest.mark.parametrize("samples", [1600, 480_000, 480_001])
def test_sounds_of_any_length_are_heard(server, samples):
    assert np.isfinite(scores(ask(server, "ears", user(audio(tone(440, samples)))))).all()


def test_media_need_a_model_with_that_sense_and_room(server):
    deaf = server.refusal(CHAT, model="tiles", messages=[user(audio(tone(440)))])
    assert "cannot hear audio. Use ears" in deaf["message"]
    album = server.refusal(CHAT, messages=[user(*[image(noise(0))] * 500)])
    assert album["code"] == "context_length_exceeded"


def test_a_models_sliding_default_does_not_keep_pictures_out(tmp_path):
    source = write_pair(tmp_path, KINDS["tiles"])
    table = f'[models.tiles]\nsource = "{source}"\nn_threads = 1\nctx_shift = true'
    with serve_config(tmp_path, table) as server:
        message = user(image(noise(0)))
        assert scores(ask(server, "tiles", message)).size == 6
        assert server.refusal(CHAT, messages=[message], ctx_shift=True)["param"] == "ctx_shift"


def recognised(server, model, *messages):
    """Whether all of this chat completion's prompt has been computed before."""
    reply = ask(server, model, *messages)
    return cached(reply) == reply["usage"]["prompt_tokens"] - 1


def shot_and_result(picture):
    call = {"id": "c", "type": "function", "function": {"name": "shoot", "arguments": "{}"}}
    result = user("Here", image(picture)) | {"role": "tool", "tool_call_id": "c"}
    return user("Shoot"), {"role": "assistant", "tool_calls": [call]}, result


def test_anthropic_images_make_the_same_prompt(server, listed):
    def block(**source):
        return {"type": "image", "source": source}

    def inline(seed):
        return block(type="base64", media_type="image/png", data=encoded(noise(seed)))

    with anthropic.Anthropic(base_url=str(server.http.base_url), api_key="none") as client:
        asked = [user("A", inline(20), block(type="url", url=f"http://{listed.host}/picture"))]
        usage = client.messages.create(model="tiles", max_tokens=1, messages=asked).usage
        counted = client.messages.count_tokens(model="tiles", messages=asked).input_tokens
        assert counted == usage.input_tokens + usage.cache_read_input_tokens
        assert recognised(server, "tiles", user("A", image(noise(20)), image(noise(0))))

        call = {"type": "tool_use", "id": "c", "name": "shoot", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c"} | {
            "content": user("Here", inline(21))["content"]
        }
        turns = [user("Shoot"), {"role": "assistant", "content": [call]}, user(result)]
        client.messages.create(model="tiles", max_tokens=1, messages=turns)
        assert recognised(server, "tiles", *shot_and_result(noise(21)))


def test_responses_show_media_and_keep_them(server):
    responses = server.openai.responses
    picture = {"type": "input_image", "image_url": data_url(noise(22)), "detail": "low"}
    for model, part, same in [
        ("tiles", picture, image(noise(22))),
        ("ears", *[audio(tone(50))] * 2),
    ]:
        # Greedy, because a sampled reply can be empty, and then leaves no turn in the history.
        asked = [user(part, "?")]
        first = responses.create(model=model, input=asked, max_output_tokens=1, temperature=0)
        assert recognised(server, model, user(same, "?"))
        second = responses.create(
            model=model, input="More", previous_response_id=first.id, max_output_tokens=1
        )
        assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 5
        (stored,) = server.http.get(f"/v1/responses/{first.id}/input_items").json()["data"]
        assert stored["content"][0]["type"] == part["type"]

    call = {"type": "function_call", "call_id": "c", "name": "shoot", "arguments": "{}"}
    output = [{"type": "input_text", "text": "Here"}, picture]
    result = {"type": "function_call_output", "call_id": "c", "output": output}
    responses.create(model="tiles", input=[user("Shoot"), call, result], max_output_tokens=1)
    assert recognised(server, "tiles", *shot_and_result(noise(22)))
    drawn = [{"role": "assistant", "content": [picture]}]
    assert server.refusal("/v1/responses", input=drawn)["code"] == "unsupported_content"


def test_ollama_images_go_before_the_text(server):
    with ollama.Client(str(server.http.base_url)) as client:
        brief = {"num_predict": 1}
        client.chat(
            "tiles", [{"role": "user", "content": "?", "images": [noise(23)]}], options=brief
        )
        assert recognised(server, "tiles", user(image(noise(23)), "?"))
        client.generate("tiles", "?", images=[noise(24)], options=brief)
        assert recognised(server, "tiles", user(image(noise(24)), "?"))
        assert "vision" in client.show("tiles").capabilities
        assert "vision" not in client.show("ears").capabilities


def test_props_list_the_senses(server):
    for model, sees in [("tiles", True), ("ears", False)]:
        props = server.http.get("/props", params={"model": model}).json()
        assert props["modalities"] == {"vision": sees, "audio": not sees}


def test_a_listed_host_is_fetched_from(server, listed):
    fetched = ask(server, "tiles", user(image(f"http://{listed.host}/moved")))
    assert distance(fetched, ask(server, "tiles", user(image(noise(0))))) < ROUNDING
    missing = server.refusal(CHAT, messages=[user(image(f"http://{listed.host}/gone"))])
    assert "404" in missing["message"]


def test_another_port_is_not_reached_even_by_a_redirect(server, listed, unlisted):
    for url in (f"http://{unlisted.host}/picture", f"http://{listed.host}/away"):
        error = server.refusal(CHAT, messages=[user(image(url))])
        assert f"{unlisted.host} is not among" in error["message"]
    assert not unlisted.asked


def test_nothing_is_fetched_by_default(smolvlm, unlisted):
    error = smolvlm.refusal(CHAT, messages=[user(image(f"http://{unlisted.host}/picture"))])
    assert error["code"] == "media_not_fetched"
    assert not unlisted.asked


def test_a_real_model_sees_a_drawing(smolvlm):
    drawing = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(drawing).ellipse((200, 8, 312, 120), "red")

    def answer(question):
        messages = [user(image(file_of(drawing)), question)]
        return smolvlm.openai.chat.completions.create(
            model="eyes", messages=messages, temperature=0, max_tokens=16
        )

    assert "red" in answer("What colour is the shape?").choices[0].message.content.lower()
    second = answer("What shape is it?")
    assert "circle" in second.choices[0].message.content.lower()
    assert second.usage.prompt_tokens - second.usage.prompt_tokens_details.cached_tokens < 16
