"""Dictation and reading aloud."""

import re

import pytest
from playwright.sync_api import expect

from tests.api.console.acts import Played, button, serve_sources
from tests.programs import needs
from tests.sounds import WHISPER, spoken, wav
from tests.tiny_models import write_model
from tests.tiny_voices import write_piper

# It records what is sent to be spoken, and how many samples are played.
LISTEN = """() => {
    const heard = (window.heard = { inputs: [], samples: 0 }), send = fetch;
    window.fetch = (path, options) => {
        if (path === "v1/audio/speech") heard.inputs.push(JSON.parse(options.body).input);
        return send(path, options);
    };
    const start = AudioBufferSourceNode.prototype.start;
    AudioBufferSourceNode.prototype.start = function (when) {
        heard.samples += this.buffer.length;
        start.call(this, when);
    };
}"""
# It puts a recording in the microphone's place. The page is marked `spoken` once that has played.
SPEAK = """(wav) => {
    navigator.mediaDevices.getUserMedia = async () => {
        const context = new AudioContext(), microphone = context.createMediaStreamDestination();
        const buffer = await context.decodeAudioData(new Uint8Array(wav).buffer);
        const source = new AudioBufferSourceNode(context, { buffer });
        source.onended = () => document.body.classList.add("spoken");
        source.connect(microphone);
        source.start(context.currentTime + 0.3);
        return (window.microphone = microphone.stream);
    };
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    sources = {"chat": write_model(folder, "llama"), "voice": write_piper(folder)}
    sources["ears"] = WHISPER
    with serve_sources(folder, sources) as server:
        yield server


@pytest.fixture
def page(visit, server):
    page = visit(server)
    expect(page.get_by_label("Voice model")).to_have_value("voice")
    return page


def test_without_such_models_neither_is_offered(visit, starters):
    page = visit(starters)
    expect(page.locator("#chat-model")).to_have_value("chat")
    Played(page, "Hello").end("Neigh.")
    expect(page.locator("#dictate:visible, .read:visible, .voice:visible")).to_have_count(0)


@pytest.mark.chromium_only("Firefox plays no sound without an output device")
def test_a_reply_is_read_without_its_marks_and_code_and_can_be_stopped(page, server):
    page.evaluate(LISTEN)
    page.get_by_label("Read each reply aloud").check()
    with page.expect_response("**/v1/audio/speech"):
        Played(page, "Hello").end("# go\n**on**\n```\ncode\n```")
    expect(button(page, "Read aloud")).to_be_visible()
    sound = server.http.post(
        "/v1/audio/speech", json={"input": "go\n\non", "response_format": "pcm"}
    )
    assert page.evaluate("heard") == {"inputs": ["go\n\non"], "samples": len(sound.content) // 2}

    sentence = "a horse is a horse."
    with page.expect_response("**/v1/audio/speech"):
        Played(page, "More").end(f"{sentence} " * 2000)
    button(page, "Stop reading").click()
    expect(button(page, "Read aloud")).to_have_count(2)
    passage = page.evaluate("heard.inputs[1]")
    assert (len(passage) <= 1000, passage.endswith(sentence)) == (True, True)


@needs("espeak-ng")
@pytest.mark.chromium_only("Firefox plays no sound without an output device")
def test_dictated_words_join_the_draft_and_outlast_a_failed_request(page):
    page.evaluate(SPEAK, list(wav(spoken("Please close the window before you leave the room."))))
    page.get_by_label("Message").fill("Tell me:")
    page.route("**/transcriptions", lambda route: route.abort(), times=1)
    button(page, "Dictate").click()
    expect(button(page, "Finish dictating")).to_be_visible()
    expect(page.locator("body.spoken")).to_be_attached()
    button(page, "Finish dictating").click()
    button(page, "Try again").click()
    expect(page.get_by_label("Message")).to_have_value(
        re.compile("^Tell me: Please close the window")
    )
    assert page.evaluate("microphone.getTracks()[0].readyState") == "ended"


def test_without_a_microphone_the_cause_is_named(page):
    page.evaluate("delete Navigator.prototype.mediaDevices")  # As on plain HTTP from elsewhere.
    button(page, "Dictate").click()
    expect(page.locator("#notice")).to_contain_text("only on HTTPS or localhost")


@pytest.mark.firefox
def test_the_server_reads_the_browsers_own_recording_and_a_tone_gives_no_words(page):
    button(page, "Dictate").click()
    expect(page.locator("#dictation-status")).to_have_text(re.compile(r"Listening 0:(?!00)"))
    button(page, "Finish dictating").click()
    expect(page.locator("#notice p")).to_have_text("No words were heard.")
