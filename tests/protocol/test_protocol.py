from hypothesis import given
from hypothesis import strategies as st

from corral.config.sampling import SamplingOptions
from corral.protocol import Delta, Report, Sampling, Unframer, frame


@given(st.lists(st.lists(st.text())), st.integers(1, 50))
def test_messages_survive_any_cut_of_the_stream(steps, size):
    sent = [[Delta(1, 0, text) for text in step] for step in steps]
    data = b"".join(map(frame, sent))
    unframer = Unframer(list[Report])
    received = [m for at in range(0, len(data), size) for m in unframer.feed(data[at : at + size])]
    assert received == [message for step in sent for message in step]


def test_every_sampling_setting_can_be_asked_for():
    assert set(SamplingOptions.model_fields) == set(Sampling.__struct_fields__)
