from typing import get_args

import pytest

from corral.config.model import ModelSettings
from corral.config.settings import STARTER_MODELS, Settings, load_settings
from corral.errors import ConfigError


@pytest.fixture
def load(tmp_path):
    def load(*sources, toml=None, environment=None, **flags):
        config = None
        if toml is not None:
            config = tmp_path / "corral.toml"
            config.write_bytes(toml.encode())
        return load_settings(sources, flags, config, environment or {})

    return load


def test_no_source_means_the_starters(load):
    assert {name: model.source for name, model in load().models.items()} == STARTER_MODELS


def test_flags_beat_variables_which_beat_the_file(load):
    settings = load(
        toml='port = 1\nhost = "file"\napi_key = "file"',
        environment={"CORRAL_PORT": "2", "CORRAL_HOST": "variable", "CORRAL_PARALLEL": "3"},
        port=4,
        host=None,
    )
    assert (settings.port, settings.host, settings.api_key) == (4, "variable", ["file"])
    assert settings.models["chat"].parallel == 3


def test_a_model_table_beats_the_shared_size_and_may_tune_a_starter(load):
    models = load(toml="[models.chat]\nctx_size = 4096\ntemperature = 0", ctx_size=256).models
    assert (models["chat"].ctx_size, models["embed"].ctx_size) == (4096, 256)
    assert models["chat"].temperature == 0


def test_the_command_lines_models_come_first(load):
    models = load("a=org/one", "org/two:Q8_0", toml='[models.b]\nsource = "org/three"').models
    assert list(models) == ["a", "org/two:Q8_0", "b"]


def test_a_file_as_windows_saves_it_with_paths_from_its_own_folder(load, tmp_path):
    (tmp_path / "a=b.gguf").touch()
    settings = load(toml='\ufeffhome = "store"\r\n[models.m]\r\nsource = "a=b.gguf"\r\n')
    assert settings.home == tmp_path / "store"
    assert settings.models["m"].source == str(tmp_path / "a=b.gguf")
    assert list(load(str(tmp_path / "a=b.gguf")).models) == ["a=b"]


@pytest.mark.parametrize("service", ["CORRAL", "CORRAL_API", "CORRAL_ADMIN", "CORRAL_MODELS"])
def test_the_variables_of_a_kubernetes_service_are_left_alone(load, service):
    address = "tcp://10.0.0.1:80"
    variables = {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80"}
    variables |= {"PORT": address, "PORT_80_TCP": address, "PORT_80_TCP_PROTO": "tcp"}
    variables |= {"PORT_80_TCP_PORT": "80", "PORT_80_TCP_ADDR": "10.0.0.1"}
    environment = {f"{service}_{name}": value for name, value in variables.items()}
    assert load(toml="port = 9", environment=environment) == load(toml="port = 9")


def test_an_empty_home_variable_is_not_the_working_folder(load):
    assert load(environment={"CORRAL_HOME": ""}).home == load().home


def words(annotation):
    if isinstance(annotation, str):
        return [annotation]
    return [word for part in get_args(annotation) for word in words(part)]


@pytest.mark.parametrize(("kind", "table"), [(Settings, ""), (ModelSettings, "[models.chat]\n")])
def test_letter_case_matters_in_no_choice_of_words(load, kind, table):
    lines = [
        (name, f'["{word}"]' if name == "samplers" else f'"{word}"')
        for name, field in kind.model_fields.items()
        for word in words(field.annotation)
    ]
    assert len(lines) > 5
    for name, value in [*lines, ("keep_alive", '"1h30m"')]:
        assert load(toml=f"{table}{name} = {value.upper()}") == load(
            toml=f"{table}{name} = {value}"
        )


def test_letter_case_matters_in_no_variable_or_flag(load):
    variables = {"CORRAL_LOG_LEVEL": "Debug", "CORRAL_SERVE_STORE": "FALSE"}
    settings = load(environment=variables, log_format="JSON", host="LocalHost", cache_disk="1GIB")
    assert (settings.log_level, settings.log_format) == ("debug", "json")
    assert (settings.serve_store, settings.cache_disk) == (False, 2**30)
    settings.check_guarded()


def test_a_chat_template_is_text_or_a_file_beside_the_config(load, tmp_path):
    def template(value):
        return load(toml=f"[models.chat]\nchat_template = '{value}'").models["chat"].chat_template

    (tmp_path / "mine.jinja").write_bytes("\ufeff{{ messages }}\r\né".encode())
    assert template("mine.jinja") == "{{ messages }}\né"
    assert template("{{ mine.jinja }}") == "{{ mine.jinja }}"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("mine.jinja", None, "there is no file .*/mine.jinja"),
        ("chatml", None, "It is not Jinja text"),
        ("mine.jinja", b"", "holds no Jinja template"),
        ("mine.jinja", "{{ messages }}".encode("utf-16"), "not text in UTF-8"),
        ("tokenizer_config.json", b'{"chat_template": "{{ messages }}"}', "Jinja text alone"),
    ],
)
def test_a_chat_template_that_is_neither_is_named(load, tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"models.chat.chat_template: .*{cause}"):
        load(toml=f"[models.chat]\nchat_template = '{name}'")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"toml": "ctx-size = 1"}, "ctx-size is not a setting. Did you mean ctx_size?"),
        ({"toml": "[model.a]"}, "Did you mean models?"),
        ({"toml": "[models.chat]\ntemprature = 1"}, "Did you mean temperature?"),
        ({"toml": "[models.chat]\nn_parallel = 1"}, "Did you mean parallel?"),
        ({"toml": "colour = 1"}, "The settings are: "),
        ({"environment": {"CORRAL_APIKEY": "k"}}, "Did you mean CORRAL_API_KEY?"),
        ({"environment": {"CORRAL_PROT": "1"}}, "Did you mean CORRAL_PORT?"),
        ({"environment": {"CORRAL_PORT": "http"}}, "port: Input should be a valid integer"),
        ({"environment": {"CORRAL_API_KEY": ""}}, "api_key: A key must"),
        ({"environment": {"CORRAL_CONFIG": "absent.toml"}}, "absent.toml cannot be read"),
        ({"toml": "port ="}, "not valid TOML"),
        ({"toml": 'models = ["a"]'}, "such as [models.chat]"),
        ({"toml": "[models.caht]\ntop_k = 1"}, "models.caht.source: Field required"),
        ({"toml": "[models.chat]\ntop_p = 7"}, "models.chat.top_p: "),
        ({"ctx_size": 512, "kv_size": 256}, "kv_size 256 cannot hold one ctx_size of 512"),
        ({"toml": "parallel = true"}, "parallel: Input should be a number"),
        ({"toml": "[models.chat]\ncache_ram = 8192"}, "8192 bytes hold nothing. Write a unit"),
        ({"cache_disk": "10"}, "cache_disk: 10 bytes hold nothing"),
        ({"toml": 'media_hosts = ["https://a.example"]'}, "would match nothing"),
        ({"toml": "[models.chat]\nimage_min_tokens = 9\nimage_max_tokens = 8"}, "9 is more than"),
        ({"environment": {"CORRAL_N_GPU_LAYERS": "0"}}, "CORRAL_N_GPU_LAYERS is not read"),
        ({"parallel": 0}, "parallel: "),
        ({"toml": "keep_responses = 90"}, 'keep_responses: Write a unit, as in "90d"'),
        ({"environment": {"CORRAL_KEEP_RESPONSES": "7"}}, "Write a unit"),
        ({"toml": '[keys.ann]\napi_key = "k"'}, "[keys.ann]: api_key is written key here."),
    ],
)
def test_a_mistake_is_named(load, given, message):
    with pytest.raises(ConfigError) as raised:
        load(**given)
    assert message in raised.value.message


def test_a_name_is_used_once(load):
    with pytest.raises(ConfigError, match="Two models are named a"):
        load("a=org/one", "a=org/two")
