import base64
import io
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile

from tests.programs import needs
from tests.support import CORRAL, environment, serve, serve_config, wait_for
from tests.tiny_models import write_model
from tests.tiny_voices import (
    PITCHES,
    PRESETS,
    RATE,
    SAMPLES_PER_ID,
    VOCODER_PITCH,
    pitch,
    write_piper,
    write_pocket,
    write_soprano,
)

PATH = "/v1/audio/speech"
LJSPEECH = "rhasspy/piper-voices:en_US-ljspeech-medium"
TEXT = "The first sentence is here. And a second one follows it, after a pause. Then a third."
ENDLESS = "This goes on and on. " * 1500


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voices")
    models = {
        "chat": write_model(folder, "llama"),
        "hum": write_piper(folder),
        "soprano": write_soprano(folder / "soprano"),
        "pocket": write_pocket(folder / "pocket"),
    }
    config = "".join(
        f'[models.{name}]\nsource = "{path}"\nn_threads = 1\ntemperature = 0\nseed = 1\n'
        for name, path in models.items()
    )
    with serve_config(folder, config) as running:
        yield running


def say(server, text=TEXT, model="hum", voice="low", **more):
    return server.openai.audio.speech.create(model=model, input=text, voice=voice, **more)


def samples(server, *arguments, **more):
    data = say(server, *arguments, response_format="pcm", **more).content
    return np.frombuffer(data, "<i2") / 32768


def events(server, **body):
    response = server.http.post(PATH, json={"stream_format": "sse", **body})
    assert response.headers["content-type"].startswith("text/event-stream")
    return [json.loads(each.removeprefix("data: ")) for each in response.text.split("\n\n")[:-1]]


@pytest.mark.parametrize("voice", PITCHES)
def test_each_speaker_is_heard_at_24_khz(server, voice):
    heard = samples(server, "abcdefghij" * 5, voice=voice)
    assert len(heard) == (2 * 50 + 3) * SAMPLES_PER_ID * 24_000 / RATE
    assert pitch(heard) == pytest.approx(PITCHES[voice], abs=2)
    assert server.http.get("/props?model=hum").json()["voices"] == list(PITCHES)


@pytest.mark.parametrize(
    ("name", "media_type", "subtype"),
    [
        (None, "audio/mpeg", "MPEG_LAYER_III"),
        ("opus", "audio/ogg", "OPUS"),
        ("wav", "audio/wav", "PCM_16"),
    ],
)
def test_formats_hold_the_whole_speech(server, name, media_type, subtype):
    reply = say(server, **{"response_format": name} if name else {})
    assert reply.response.headers["content-type"] == media_type
    with soundfile.SoundFile(io.BytesIO(reply.content)) as file:
        assert (file.samplerate, file.channels, file.subtype) == (24_000, 1, subtype)
        heard = file.read()
    assert len(heard) == pytest.approx(len(samples(server)), abs=2400)
    assert pitch(heard) == pytest.approx(PITCHES["low"], abs=3)


@needs("ffmpeg")
@pytest.mark.parametrize("name", ["mp3", "opus", "aac", "flac", "wav"])
def test_another_decoder_reads_every_format_without_complaint(server, name):
    command = ["ffmpeg", "-v", "error", "-i", "pipe:0", "-ar", "24000", "-f", "f32le", "pipe:1"]
    data = say(server, response_format=name).content
    decoded = subprocess.run(command, input=data, capture_output=True, check=True)
    assert not decoded.stderr
    heard = np.frombuffer(decoded.stdout, "<f4")
    assert 0 <= len(heard) - len(samples(server)) < 6000
    assert pitch(heard) == pytest.approx(PITCHES["low"], abs=3)


@pytest.mark.parametrize("speed", [0.25, 1.5, 4])
def test_speed_changes_the_length_and_not_the_pitch(server, speed):
    heard = samples(server, speed=speed)
    assert len(heard) == pytest.approx(len(samples(server)) / speed, abs=3)
    assert pitch(heard) == pytest.approx(PITCHES["low"], abs=6)


def test_events_carry_a_sentence_each(server):
    *deltas, done = events(server, model="hum", input=TEXT, response_format="pcm")
    assert [each["type"] for each in deltas] == ["speech.audio.delta"] * 3
    joined = b"".join(base64.b64decode(each["audio"]) for each in deltas)
    assert joined == say(server, response_format="pcm").content
    assert (done["type"], done["usage"]["input_tokens"]) == ("speech.audio.done", len(TEXT))


def test_llama_servers_route_gives_wav_from_the_first_model_that_speaks(server):
    reply = server.http.post("/tts", json={"prompt": TEXT})
    assert reply.content == say(server, response_format="wav").content
    reply = server.http.post("/tts", json={"input": TEXT, "response_format": "pcm16"})
    assert reply.content == say(server, response_format="pcm").content


def test_a_gguf_model_speaks_through_its_vocoder(server):
    def heard(text):
        return samples(server, text, model="soprano", voice="nova")

    first, other = heard("One thing."), heard("Something else.")
    assert pitch(first) == pytest.approx(VOCODER_PITCH, abs=20)
    assert not np.array_equal(first, other)
    assert np.array_equal(heard("One thing. Something else."), np.concatenate([first, other]))


def test_a_gguf_models_preset_voices_differ(server):
    assert server.http.get("/props?model=pocket").json()["voices"] == PRESETS
    ada, ben, again = (samples(server, "Hello.", "pocket", name) for name in [*PRESETS, "ada"])
    assert ada.std() > 0.01
    assert np.array_equal(ada, again)
    assert not np.array_equal(ada, ben)


def test_listeners_do_not_hear_each_other(server):
    def heard(text):
        return say(server, text, model="pocket", voice="ben", response_format="pcm").content

    texts = ["Ab. Cd.", "Ef. Gh."]
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(heard, texts)) == list(map(heard, texts))


def test_a_long_text_streams_lets_others_in_and_stops_when_its_listener_leaves(server):
    create = server.openai.audio.speech.with_streaming_response.create
    with create(model="soprano", input=ENDLESS, voice="alloy") as response:
        chunks = response.iter_bytes()
        assert next(chunks)
        assert say(server, "Me too.", model="soprano", voice="alloy").content
        assert [each["type"] for each in server.slots("soprano")["requests"]] == ["speech"]
    wait_for(lambda: not server.slots("soprano")["requests"])


def test_speech_needs_the_key_and_is_held_to_max_requests(tmp_path):
    model = write_soprano(tmp_path / "model")
    config = f'api_key = "none"\nmax_requests = 1\n[models.m]\nsource = "{model}"\nn_threads = 1\n'
    with serve_config(tmp_path, config) as server:
        server.refusal(PATH, 401, input="Hello.")
        create = server.openai.audio.speech.with_streaming_response.create
        with create(model="m", input=ENDLESS, voice="alloy"), pytest.raises(openai.RateLimitError):
            say(server, "Hello.", "m", "alloy")


def test_speech_is_counted(server):
    say(server)
    metrics = server.http.get("/metrics").text
    assert f'corral_requests_total{{model="hum",route="{PATH}",status="200"}}' in metrics
    assert 'corral_time_to_first_token_seconds_count{model="hum"}' in metrics


@pytest.mark.parametrize(
    ("fault", "param", "says"),
    [
        ({"voice": "alloy"}, "voice", "low, high"),
        ({"model": "soprano", "voice": {"id": "bob"}}, "voice", "no voice 'bob'"),
        ({"input": " ... "}, "input", "no letter"),
        ({"input": "a" * 32_769}, "input", "32768"),
        ({"speed": 0.2}, "speed", "0.25"),
        ({"response_format": "ogg"}, "response_format", "mp3"),
        ({"instructions": "Whisper."}, "instructions", "not supported"),
        ({"speaker_ref_b64": "AAAA"}, "speaker_ref_b64", "not supported"),
        ({"model": "chat"}, "model", "cannot speak"),
    ],
)
def test_refusals(server, fault, param, says):
    error = server.refusal(PATH, **{"model": "hum", "input": "Hello."} | fault)
    assert error["param"] == param
    assert says in error["message"]


@pytest.mark.parametrize("model", ["hum", "soprano"])
def test_a_voice_is_refused_for_text_and_listed_everywhere(server, model):
    server.refusal("/v1/completions", model=model, prompt="a")
    server.refusal("/tokenize", model=model, content="a")
    server.post("/api/show", model=model)
    for path in ("/v1/models", "/api/tags", "/api/ps", "/status", "/v1/devices"):
        assert model in server.http.get(path).text
    assert server.http.get("/models/info", params={"model": model}).status_code < 500


def failure(folder, source, **env):
    command = [CORRAL, "serve", "--port", "0", source]
    env = environment(CORRAL_HOME=str(folder / "home"), **env)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode
    assert "Traceback" not in done.stderr
    return " ".join(done.stderr.split())


def test_a_missing_extra_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['onnxruntime'] = None")
    path = f"{tmp_path}:{environment().get('PYTHONPATH', '')}"
    message = failure(tmp_path, write_piper(tmp_path), PYTHONPATH=path)
    assert "`speech` extra, and onnxruntime is missing" in message


def test_missing_programs_are_named(tmp_path):
    voice = write_piper(tmp_path, phoneme_type="espeak")
    assert "apt install espeak-ng" in failure(tmp_path, voice, PATH=str(tmp_path))
    env = {"PATH": str(tmp_path), "CORRAL_HOME": str(tmp_path / "home")}
    with serve(write_piper(tmp_path), env=env) as server:
        assert (
            "apt install ffmpeg"
            in server.refusal(PATH, input="a", response_format="aac")["message"]
        )


def test_a_model_with_a_tts_template_is_refused(tmp_path):
    def add_template(writer):
        writer.add_string("tokenizer.chat_template.tts", "{{ messages[0].content }}")

    assert "`tts` template" in failure(tmp_path, write_soprano(tmp_path / "model", add_template))


@needs("espeak-ng")
def test_a_real_voice_speaks_under_any_of_openais_names():
    with serve(f"voice={LJSPEECH}") as server:
        for name in ("alloy", "shimmer"):
            heard, rate = soundfile.read(io.BytesIO(say(server, TEXT, "voice", name).content))
            assert 4 < len(heard) / rate < 9
            loudness = heard[: len(heard) // 480 * 480].reshape(-1, 480).std(axis=1)
            assert np.quantile(loudness, 0.75) > 10 * np.quantile(loudness, 0.05)
            assert 100 < pitch(heard) < 1000
        assert len(samples(server, "7777777 " * 7, "voice", "alloy")) > 10 * 24_000
        (worker,) = server.workers
        assert not [each.path for each in worker.memory_maps() if "espeak" in each.path]
