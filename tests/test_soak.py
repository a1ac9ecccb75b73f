from tests.soak import soak


def test_a_short_soak(tmp_path):
    counts = soak(tmp_path, seconds=4)
    assert all(counts[what] for what in ("right answers", "clients that left", "kills"))
