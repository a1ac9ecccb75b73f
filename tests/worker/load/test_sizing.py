import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.errors import ModelError
from corral.modelinfo.footprint import StateCosts
from corral.protocol import Load
from corral.worker.load.sizing import CPU, GPU, choose_sizes

GIB = 2**30
SMALL = StateCosts(per_cell=40_960, per_slot=200_000)


def sizes(trained=8192, costs=SMALL, free=20 * GIB, **given):
    return choose_sizes(Load("model", **given), trained, costs, CPU, free)


@given(
    st.integers(512, 2**20),
    st.builds(StateCosts, st.integers(0, 500_000), st.integers(10**5, 10**8)),
    st.sampled_from([CPU, GPU]),
    st.integers(2 * GIB, 200 * GIB),
)
def test_automatic_sizes_fit_the_memory_and_each_other(trained, costs, policy, free):
    chosen = choose_sizes(Load("model"), trained, costs, policy, free)
    assert 512 <= chosen.ctx_size <= min(trained, chosen.kv_size)
    assert 1 <= chosen.parallel < chosen.slots <= 256
    assert chosen.kv_size * costs.per_cell + chosen.slots * costs.per_slot <= free * policy.share


def test_given_sizes_are_kept_up_to_the_trained_context():
    assert sizes(ctx_size=1000, kv_size=3000, parallel=255)[:3] == (1000, 3000, 255)
    assert sizes(ctx_size=100_000).ctx_size == 8192
    assert sizes(trained=2**20, ctx_size=100_000)[:2] == (100_000, 100_000)
    assert sizes(kv_size=1000).ctx_size == 1000


def test_a_size_that_cannot_fit_is_refused_with_the_figures():
    with pytest.raises(ModelError, match=r"need 38\.2 GiB, but 20\.0 GiB is free"):
        sizes(kv_size=1_000_000)
