"""How machines of several shapes are divided among replicas."""

import pytest

from corral import system
from corral.config.model import ModelSettings
from corral.errors import ModelError
from corral.pool import layout
from corral.pool.layout import Share
from corral.protocol import Device
from corral.protocol.gpus import matching_gpus

GIB = 2**30
PLAIN = ModelSettings(source="model.gguf")


def gpus(*free):
    return [Device(f"CUDA{n}", "", "CUDA", "gpu", 0, each * GIB) for n, each in enumerate(free)]


@pytest.fixture
def two_sockets(monkeypatch):
    """Eight cores of two threads, numbered as on many servers: the nodes' cores alternate."""
    cores = [[n, n + 8] for n in range(8)]
    monkeypatch.setattr(system, "CAN_CONFINE", True)
    monkeypatch.setattr(system, "_cgroups", list)
    monkeypatch.setattr(system, "allowed_cores", lambda: range(16))
    monkeypatch.setattr(system, "numa_nodes", lambda: [set(range(n, 16, 2)) for n in (0, 1)])
    monkeypatch.setattr(system, "physical_cores", lambda _: cores)


@pytest.mark.parametrize(
    ("count", "cores"),
    [
        (2, [[0, 2, 4, 6], [1, 3, 5, 7]]),
        (4, [[0, 2], [4, 6], [1, 3], [5, 7]]),
        (3, [[0, 2], [1, 4, 6], [3, 5, 7]]),
    ],
)
@pytest.mark.usefixtures("two_sockets")
def test_replicas_get_whole_cores_of_one_numa_node_where_they_can(count, cores):
    expected = [Share(cpu_mask=each + [n + 8 for n in each], n_threads=len(each)) for each in cores]
    assert layout.divide(PLAIN, count, []) == expected


@pytest.mark.usefixtures("two_sockets")
def test_a_quota_and_a_mac_limit_only_the_threads(monkeypatch):
    monkeypatch.setattr(system, "CAN_CONFINE", False)
    monkeypatch.setattr(system, "core_count", lambda _: 4)
    assert layout.divide(PLAIN, 2, []) == [Share(n_threads=2)] * 2
    with pytest.raises(ModelError, match="17 replicas need a core each, and it may use 16"):
        layout.divide(PLAIN, 17, [])


def test_replicas_get_the_gpus_that_the_model_may_use():
    named = ModelSettings(source="model.gguf", devices=["cuda1", "CUDA3", "CPU"])
    assert layout.divide(PLAIN, 2, gpus(8, 8, 8, 8)) == [
        Share(["CUDA0", "CUDA1"]),
        Share(["CUDA2", "CUDA3"]),
    ]
    usable = matching_gpus(named.devices, gpus(8, 8, 8, 8))
    assert layout.divide(named, 2, usable) == [Share(["CUDA1"]), Share(["CUDA3"])]
    with pytest.raises(
        ModelError, match="3 replicas need a GPU each, and it may use only CUDA1, C"
    ):
        layout.divide(named, 3, usable)


def test_copies_are_automatic_only_where_several_fit_and_no_setting_places_the_model():
    assert layout.copies_that_fit(gpus(24, 11, 24), 10 * GIB) == [
        Share(["CUDA0"]),
        Share(["CUDA2"]),
    ]
    assert layout.copies_that_fit(gpus(24, 11), 10 * GIB) == [Share()]
    assert layout.is_automatic(PLAIN)
    for given in ({"replicas": 1}, {"n_gpu_layers": 20}, {"devices": ["CPU"]}, {"rpc": ["a:1"]}):
        assert not layout.is_automatic(ModelSettings(source="model.gguf", **given))
