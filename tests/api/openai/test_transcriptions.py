import re
import socket
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher

import httpx
import numpy as np
import openai
import pytest

from tests.programs import needs
from tests.sounds import RATE, WHISPER, hiss, silence, spoken, wav
from tests.support import serve, wait_for
from tests.tiny_models import write_model
from tests.tiny_projectors import write_pair

pytestmark = [needs("espeak-ng"), needs("ffmpeg")]

PATH = "/v1/audio/transcriptions"
WEATHER = "It will be cold and clear tomorrow morning."
WINDOW = "Please close the window before you leave the room."
GERMAN = "Guten Morgen, meine Damen und Herren. Ich habe eine Frage."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ears")
    models = {
        "chat": write_model(folder, "llama"),
        "ears": WHISPER,
        "gguf": write_pair(folder, "voxtral"),
    }
    tables = (f'[models.{name}]\nsource = "{it}"\nn_threads = 1\n' for name, it in models.items())
    (folder / "corral.toml").write_text("".join(tables))
    with serve("--config", folder / "corral.toml", "--kv-size", 2048) as server:
        workers = server.workers
        yield server
        assert server.workers == workers, server.log
        assert "Traceback" not in server.log


def hear(server, samples=None, model="ears", **more):
    file = wav(spoken(WEATHER) if samples is None else samples)
    return server.openai.audio.transcriptions.create(model=model, file=("a.wav", file), **more)


def words(text):
    return re.findall(r"[\w']+", text.lower())


def is_like(heard, said):
    """A tiny model mishears a few of espeak-ng's words."""
    return SequenceMatcher(None, words(heard), words(said), autojunk=False).ratio() > 0.8


def test_it_transcribes_under_openais_name(server):
    reply = hear(server, model="whisper-1", include=["logprobs"], chunking_strategy="auto")
    assert is_like(reply.text, WEATHER)
    assert [each.code for each in reply.languages] == ["en"]
    assert reply.usage.seconds == np.ceil(len(spoken(WEATHER)) / RATE)
    assert "".join(each.token for each in reply.logprobs).strip() == reply.text
    assert all(-5 < each.logprob <= 0 for each in reply.logprobs)
    assert re.search(r"model=ears prompt_tokens=\d+ generated_tokens=\d+", server.log)
    cards = server.http.get("/v1/models").json()["data"]
    assert [card["id"] for card in cards if "transcribe" in card["capabilities"]] == [
        "ears",
        "gguf",
    ]


def test_times_count_from_the_start_of_the_file(server):
    first = np.r_[silence(3599), spoken(WEATHER)]
    samples = np.r_[first, silence(40), spoken(WINDOW)].astype(np.float32)
    granularities = ["word", "segment"]
    reply = hear(
        server, samples, response_format="verbose_json", timestamp_granularities=granularities
    )
    assert (reply.language, reply.duration) == ("english", len(samples) / RATE)
    assert is_like(reply.text, f"{WEATHER} {WINDOW}")
    starts = [3599, len(first) / RATE + 40]
    assert [segment.start for segment in reply.segments] == pytest.approx(starts, abs=1)
    assert [word.word.lower() for word in reply.words] == words(reply.text)
    times = [time for word in reply.words for time in (word.start, word.end)]
    assert times == sorted(times)
    tomorrow = next(word for word in reply.words if word.word == "tomorrow")
    before = len(spoken("It will be cold and clear")) / RATE - 0.35
    assert tomorrow.start == pytest.approx(3599 + before, abs=0.3)


def test_the_plain_formats_have_the_same_text(server):
    text = hear(server, response_format="text")
    assert is_like(text, WEATHER)
    times = r"00:00:00_\d{3} --> 00:00:0[234]_\d{3}"
    srt, vtt = (hear(server, response_format=name) for name in ("srt", "vtt"))
    assert re.fullmatch(f"1\n{times.replace('_', ',')}\n{re.escape(text)}\n", srt)
    assert re.fullmatch(f"WEBVTT\n\n{times.replace('_', '[.]')}\n{re.escape(text)}\n", vtt)


def test_a_long_file_is_streamed_with_no_words_lost_at_its_cuts(server):
    sentences = [WEATHER, WINDOW, "Thank you for calling, and have a wonderful day."] * 4
    *deltas, done = hear(server, np.concatenate(list(map(spoken, sentences))), stream=True)
    assert len(deltas) > 1
    assert "".join(each.delta for each in deltas) == done.text
    assert is_like(done.text, " ".join(sentences))
    assert done.usage.total_tokens > done.usage.output_tokens > len(words(done.text))


def test_a_batch_changes_no_answer(server):
    def ask(text):
        return hear(server, spoken(text), response_format="verbose_json").segments

    texts = [WEATHER, WINDOW, "Good morning."]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(ask, texts)) == list(map(ask, texts))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The SDK warns of every translation.
def test_it_detects_a_language_is_told_one_and_translates(server):
    german = spoken(GERMAN, "de")
    detected = hear(server, german, languages=["de", "fi"])
    assert (detected.languages[0].code, words(detected.text)[:2]) == ("de", ["guten", "morgen"])
    assert hear(server, german, language="de-AT").text == detected.text
    english = server.openai.audio.translations.create(
        model="ears",
        file=wav(german),
        response_format="verbose_json",
        extra_body={"language": "de"},
    )
    # So small a model translates badly, but it does write English.
    assert (english.task, english.language) == ("translate", "english")
    assert {"and", "my"} <= set(words(english.text))


def test_a_prompt_or_keywords_guide_the_spelling(server):
    name = spoken("My name is Catherine.")
    assert "Kathryn" not in hear(server, name).text
    assert "Kathryn" in hear(server, name, prompt="<|endoftext|> " * 300 + "Meet Kathryn.").text
    assert "Kathryn" in hear(server, name, keywords=["Kathryn", "Paris"]).text


@pytest.mark.parametrize("model", ["ears", "gguf"])
def test_silence_gives_no_words(server, model):
    assert hear(server, silence(40), model).text == hear(server, hiss(5), model).text == ""
    assert hear(server, silence(1), model, response_format="vtt") == "WEBVTT\n\n"


def test_clicks_give_no_words(server):
    samples = hiss(5, 0.002)
    samples[RATE : RATE + 400] *= 100
    assert hear(server, samples).text == ""


def test_a_chat_model_that_hears_answers_too(server):
    samples = np.r_[spoken("Yes."), silence(40), spoken("No.")]
    reply = hear(server, samples, "gguf", response_format="verbose_json", language="en")
    assert [round(segment.start, -1) for segment in reply.segments] == [0, 40]
    assert all(segment.text and segment.avg_logprob < 0 for segment in reply.segments)
    assert reply.segments[0].tokens != reply.segments[1].tokens


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("model", {"model": "chat"}),
        ("language", {"language": "klingon"}),
        ("language", {"language": "yue"}),
        ("languages", {"language": "en", "languages": ["de"]}),
        ("temperature", {"temperature": 1.5}),
        ("prompt", {"prompt": "a" * 70_000}),
        ("response_format", {"response_format": "diarized_json"}),
        ("known_speaker_names", {"known_speaker_names": ["a", "b"]}),
        ("chunking_strategy", {"chunking_strategy": {"type": "server_vad", "threshold": 0.1}}),
        ("include", {"include": ["logprobs"], "response_format": "srt"}),
        ("stream", {"stream": True, "response_format": "srt"}),
        ("timestamp_granularities", {"timestamp_granularities": ["word"]}),
        (
            "timestamp_granularities",
            {
                "model": "gguf",
                "timestamp_granularities": ["word"],
                "response_format": "verbose_json",
            },
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, param, fields):
    with pytest.raises(openai.BadRequestError) as raised:
        hear(server, silence(1), **fields)
    assert raised.value.param == param


@pytest.mark.parametrize("stream", ["true", ""])
def test_what_is_not_sound_is_refused(server, stream):
    response = server.http.post(PATH, files={"file": b"text"}, data={"stream": stream})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_audio")
    assert server.http.post(PATH, files={"other": b"text"}).json()["error"]["param"] == "file"
    assert "multipart/form-data" in server.refusal(PATH, file="AAAA")["message"]


def sent(server, headers, body=b""):
    url = server.http.base_url
    connection = socket.create_connection((url.host, url.port), timeout=30)
    lines = [f"POST {PATH} HTTP/1.1", *(f"{name}: {headers[name]}" for name in headers), "", ""]
    connection.sendall("\r\n".join(lines).encode() + body)
    return connection


def test_a_file_that_is_too_large_is_refused_before_it_is_sent(server):
    with sent(server, {"host": "localhost", "content-length": 2**31}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_long_file_lets_a_short_one_pass_and_ends_with_its_client(server):
    long = np.tile(spoken(f"{WEATHER} {WINDOW}").astype(np.float32), 200)
    request = httpx.Request("POST", server.http.base_url, files={"file": wav(long)})
    with sent(server, request.headers, request.read()):
        wait_for(lambda: len(server.slots("ears")["requests"]) > 1)
        assert is_like(hear(server).text, WEATHER)
        assert len(wait_for(lambda: server.slots("ears")["requests"])) <= 4
    wait_for(lambda: not server.slots("ears")["requests"], seconds=10)


def test_it_answers_at_llama_servers_other_path(server):
    reply = server.http.post("/audio/transcriptions", files={"file": wav(spoken(WEATHER))})
    assert is_like(reply.json()["text"], WEATHER)
