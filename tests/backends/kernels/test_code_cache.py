import os

import pytest

from corral.backends.kernels.code_cache import cached_code


def code_in(folder, fresh, description="Q4_K"):
    return cached_code(folder, description, lambda: fresh)


def test_code_is_compiled_once_and_kept_private(tmp_path):
    folder = tmp_path / "kernels"
    assert [code_in(folder, each) for each in (b"first", b"second")] == [b"first"] * 2
    assert code_in(folder, b"other", "Q8_0") == b"other"
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o666),
    ],
    ids=["cut", "empty", "writable by others"],
)
def test_a_file_that_cannot_be_trusted_is_replaced(tmp_path, spoil):
    code_in(tmp_path, b"first")
    spoil(*tmp_path.iterdir())
    assert [code_in(tmp_path, each) for each in (b"second", b"third")] == [b"second"] * 2


def test_one_kernels_file_does_not_pass_for_anothers(tmp_path):
    code_in(tmp_path, b"first")
    (first,) = tmp_path.iterdir()
    code_in(tmp_path, b"other", "Q8_0")
    (other,) = set(tmp_path.iterdir()) - {first}
    other.replace(first)
    assert code_in(tmp_path, b"second") == b"second"


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, caplog):
    tmp_path.chmod(0o777)
    assert [code_in(tmp_path, each) for each in (b"first", b"second")] == [b"first", b"second"]
    assert not list(tmp_path.iterdir())
    assert "others can write" in caplog.text


def test_code_that_has_long_been_unused_is_removed(tmp_path):
    code_in(tmp_path, b"old")
    (old,) = tmp_path.iterdir()
    os.utime(old, (0, 0))
    code_in(tmp_path, b"new", "Q8_0")
    assert not old.exists()
