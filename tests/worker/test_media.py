from corral.llama.model import Model
from corral.llama.projector import Projector
from corral.protocol import Load, Media
from corral.worker.media import MediaReader
from tests.tiny_projectors import noise, write_pair


def test_media_are_remembered_up_to_a_size_and_the_least_recent_goes(tmp_path):
    model, projector = sorted(write_pair(tmp_path, "gemma3").iterdir())
    spec = Load(str(model), projector=str(projector))
    projector = Projector(Model(spec), spec, 1, on_gpu=False)
    first, second, third = (Media("image", noise(seed), "image") for seed in range(3))
    reader = MediaReader(projector, 512, 2 * MediaReader(projector, 512).cells(first).size)
    one, two = reader.cells(first), reader.cells(second)
    assert reader.cells(first) is one
    reader.cells(third)
    assert reader.cells(first) is one
    assert reader.cells(second) is not two
