from pkgutil import resolve_name

import pytest

from corral.modelinfo.kinds import KINDS


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_every_kind_names_a_loader_that_exists(kind):
    assert callable(resolve_name(f"corral.worker.load.{kind.loader}"))
