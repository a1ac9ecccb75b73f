import pytest

from corral.errors import ConfigError
from corral.settings import STARTER_MODELS, load_settings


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


def test_variables_of_other_programs_are_left_alone(load):
    assert load(environment={"CORRAL_SERVICE_HOST": "10.0.0.1"}).host == "127.0.0.1"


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
        ({"toml": "[models.chat]\nswa_full = false"}, "swa_full: false is not supported"),
        ({"parallel": 0}, "parallel: "),
    ],
)
def test_a_mistake_is_named(load, given, message):
    with pytest.raises(ConfigError) as raised:
        load(**given)
    assert message in raised.value.message


def test_a_name_is_used_once(load):
    with pytest.raises(ConfigError, match="Two models are named a"):
        load("a=org/one", "a=org/two")
