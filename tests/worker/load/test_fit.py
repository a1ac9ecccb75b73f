"""The choice of placement and sizes, on made-up machines with a made-up oracle."""

from collections import defaultdict
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.backends.llama.buffers import Buffers
from corral.errors import ModelError
from corral.protocol import AwaitedModel, Device, Load, Neighbours
from corral.worker.load.fit import Demand, fit
from corral.worker.load.rooms import find_rooms

KIB, MIB, GIB = 2**10, 2**20, 2**30
LAYERS = 32


@dataclass
class Toy:
    """A model whose sizes are in bytes for each layer. The output layer is as large as any."""

    dense: int = 128 * MIB
    experts: int = 0
    per_cell: int = 4 * KIB
    per_slot: int = 0
    window: int = 0
    trained: int = 131_072
    drafter: str | None = None
    copies_lists: bool = False

    def usage(self, plan):
        place, usage = plan.placement, defaultdict(Buffers, CPU=Buffers(compute=200 * MIB))

        def add(device, **sizes):
            usage[device] = usage[device].plus(Buffers(**sizes))

        for layer in range(LAYERS + 1):
            device = _device_of(layer, place)
            add(device, weights=self.dense)
            if layer < LAYERS:
                add("CPU" if layer < place.host_experts else device, weights=self.experts)
                is_small = self.window and layer % 4 and not plan.swa_full
                cells = min(plan.kv_size, self.window * plan.slots) if is_small else plan.kv_size
                states = plan.slots * (4 if plan.undoes else 1)
                add(device, state=cells * self.per_cell + states * self.per_slot)
        lists = self.copies_lists * plan.cell_lists * plan.slots * plan.kv_size * self.per_cell
        add(_device_of(LAYERS, place), compute=100 * MIB + plan.slots * MIB // 2 + lists)
        add(place.main_gpu or "CPU", weights=plan.drafts * GIB)
        return dict(usage)


def _device_of(layer, place):
    share = (layer - (LAYERS + 1 - place.gpu_layers)) / max(place.gpu_layers, 1)
    ends = [sum(place.split[: at + 1]) / sum(place.split) for at in range(len(place.split))]
    on = (gpu for gpu, end in zip(place.gpus, ends, strict=True) if 0 <= share < end)
    return next(on, "CPU")


def device(name, kind, free):
    return Device(name, "", name.rstrip("012"), kind, int(free * GIB), int(free * GIB))


def rooms_for(spec, cards=(), host=64, mac=None, igpu=None):
    devices = [device(f"CUDA{number}", "gpu", free) for number, free in enumerate(cards)]
    devices += [device("MTL0", "igpu", mac)] if mac else []
    devices += [device("Vulkan0", "igpu", igpu)] if igpu else []
    return find_rooms(spec, [*devices, device("CPU", "cpu", host)], lambda each: each)


def fitted(toy, *cards, host=64, mac=None, igpu=None, **chosen):
    spec = Load("model", **chosen)
    demand = Demand(
        layers=LAYERS + 1,
        longest=min(toy.trained, spec.ctx_size or toy.trained, spec.kv_size or toy.trained),
        trained=toy.trained,
        has_experts=bool(toy.experts),
        has_window=bool(toy.window),
        drafter=toy.drafter,
        wants_undo=bool(toy.per_slot),
    )
    return fit(spec, demand, rooms_for(spec, cards, host, mac, igpu), toy.usage)


def planned(*arguments, **more):
    return fitted(*arguments, **more).plan


def layers_on_gpus(*arguments, **more):
    placement = planned(*arguments, **more).placement
    return placement.gpu_layers, placement.host_experts


@settings(max_examples=60)
@given(
    st.builds(
        Toy,
        dense=st.integers(MIB, 400 * MIB),
        experts=st.sampled_from([0, 300 * MIB]),
        per_cell=st.integers(0, 8 * KIB),
        per_slot=st.sampled_from([0, 2 * MIB]),
        window=st.sampled_from([0, 1024]),
        trained=st.integers(512, 2**18),
        drafter=st.sampled_from([None, "optional", "required"]),
        copies_lists=st.booleans(),
    ),
    st.lists(st.floats(0, 30), max_size=3),
    st.floats(32, 200),
)
def test_whatever_is_chosen_fits_and_has_a_useful_context(toy, cards, host):
    toy.copies_lists &= bool(cards)
    plan, usage, is_paged = fitted(toy, *cards, host=host)
    rooms = rooms_for(Load("model"), cards, host)
    for name, taken in rooms.taken(usage).items():
        assert taken <= max(rooms[name].free - rooms[name].margin, 0)
    assert not is_paged
    assert min(toy.trained, 16_384) <= plan.ctx_size <= min(toy.trained, plan.kv_size)
    assert 1 <= plan.parallel < plan.slots <= 256
    assert sum(plan.placement.split) == plan.placement.gpu_layers


def test_the_context_shrinks_to_a_useful_one_before_any_layer_leaves():
    assert planned(Toy(), 24).ctx_size == 131_072
    assert 16_384 < planned(Toy(), 8).ctx_size < 25_000
    assert layers_on_gpus(Toy(), 8) == (33, 0)
    assert layers_on_gpus(Toy(), 5) == (22, 0)
    assert planned(Toy(), 0.9).placement.gpus == ()


def test_experts_leave_before_layers_do():
    moe = Toy(dense=16 * MIB, experts=512 * MIB, per_cell=2 * KIB)
    assert layers_on_gpus(moe, 24) == (33, 0)
    assert layers_on_gpus(moe, 11) == (33, 15)
    assert layers_on_gpus(moe, 2) == (23, 32)
    assert planned(moe, 11).parallel == 128
    assert layers_on_gpus(moe, 11, n_cpu_moe=0) == (19, 0)


def test_layers_without_their_experts_crowd_onto_the_first_of_two_gpus():
    moe = Toy(dense=16 * MIB, experts=512 * MIB, per_cell=2 * KIB)
    placement = planned(moe, 6, 6).placement
    assert (placement.gpu_layers, placement.host_experts) == (33, 15)
    assert placement.split[0] > 2 * placement.split[1]


def test_a_full_gpu_is_left_alone():
    placement = planned(Toy(drafter="required"), 0.5, 24).placement
    assert (placement.gpus, placement.main_gpu, placement.gpu_layers) == (("CUDA1",), "CUDA1", 33)


def test_unified_memory_counts_once_and_a_full_host_moves_no_layer():
    assert planned(Toy(), mac=24).ctx_size == 131_072
    plan, usage, _ = fitted(Toy(), igpu=24, host=6)
    assert (plan.placement.gpu_layers, plan.ctx_size < 16_384) == (33, True)
    assert sum(each.total for each in usage.values()) <= 6 * GIB
    beside = planned(Toy(), mac=24, neighbours=Neighbours(on_igpu=16 * GIB))
    assert beside.ctx_size == planned(Toy(), mac=8).ctx_size


def test_a_mac_whose_other_programs_fill_its_ram_still_has_metals_limit():
    plan, usage, is_paged = fitted(Toy(), mac=10, host=3)
    assert (plan.placement.gpu_layers, plan.ctx_size > 16_384, is_paged) == (33, True, False)
    assert sum(each.total for each in usage.values()) <= 10 * GIB
    assert planned(Toy(), mac=10, host=5, n_gpu_layers=0).ctx_size < 16_384


def test_cell_lists_are_given_up_only_where_they_are_costly():
    plain, metal = planned(Toy(), mac=10), planned(Toy(copies_lists=True), mac=10)
    assert (plain.cell_lists, metal.cell_lists) == (True, False)
    assert (metal.ctx_size, metal.parallel) == (plain.ctx_size, 64)


def test_windows_shrink_only_if_full_length_would_cut_the_context():
    gemma = Toy(window=1024)
    assert planned(gemma, 24).swa_full
    small, full = planned(gemma, 12), planned(gemma, 12, swa_full=True)
    assert (small.swa_full, small.ctx_size) == (False, 131_072)
    assert full.ctx_size < 60_000
    assert not planned(gemma, 80, swa_full=False).swa_full


def test_an_optional_drafter_takes_nothing_from_the_context_or_the_gpu():
    assert planned(Toy(drafter="optional"), 24).drafts
    assert planned(Toy(drafter="optional"), host=16).drafts
    assert planned(Toy(drafter="optional"), 8) == planned(Toy(), 8)
    required = planned(Toy(drafter="required"), 8)
    assert (required.drafts, required.placement.gpu_layers < 33) == (True, True)


def test_states_for_drafts_take_nothing_from_the_context_or_the_slots():
    small, large = (
        planned(Toy(per_slot=size, per_cell=KIB), host=32) for size in (8 * KIB, 2 * MIB)
    )
    assert (small.undoes, large.undoes) == (True, False)
    assert (small.ctx_size, small.parallel) == (large.ctx_size, 64)


def test_a_small_model_leaves_most_of_a_card():
    starter = Toy(dense=11 * MIB, per_cell=1280, trained=8192)
    plan, usage, _ = fitted(starter, 24)
    assert usage["CUDA0"].total < 3 * GIB
    assert plan.kv_size > 4 * plan.ctx_size


def test_models_that_load_at_the_start_share_what_is_left():
    def first_of_two(devices):
        other = AwaitedModel(6 * GIB, devices, generates=True)
        return fitted(Toy(), 24, neighbours=Neighbours(awaited=(other,)))

    first = first_of_two([])
    second = planned(Toy(), 24 - first.usage["CUDA0"].total / GIB)
    assert second.placement.gpu_layers == 33
    assert second.ctx_size == pytest.approx(first.plan.ctx_size, rel=0.1)
    assert first_of_two(["CPU"]).plan.ctx_size == 131_072


def test_on_a_host_a_long_context_takes_half_of_what_others_have_not_been_promised():
    alone = fitted(Toy(), host=16)
    assert 11 * GIB < alone.usage["CPU"].total < 12 * GIB
    assert planned(Toy(), host=24, neighbours=Neighbours(promised=8 * GIB)) == alone.plan
    assert planned(Toy(), host=5).ctx_size == 4096


def test_weights_that_do_not_fit_are_paged_beside_a_useful_context():
    plan, _, is_paged = fitted(Toy(), host=3)
    assert (is_paged, plan.ctx_size) == (True, 16_384)


@pytest.mark.parametrize("chosen", [{"use_mlock": True}, {"use_mmap": False}])
def test_weights_that_cannot_be_paged_are_counted(chosen):
    plan, _, is_paged = fitted(Toy(), host=4.4, **chosen)
    assert (is_paged, plan.ctx_size) == (False, 512)


def test_in_a_small_container_the_context_comes_before_the_slots():
    plan, usage, _ = fitted(Toy(dense=11 * MIB, per_cell=1280, trained=8192), host=0.8)
    assert (plan.ctx_size > 3000, plan.parallel >= 16) == (True, True)
    assert usage["CPU"].total <= 0.8 * GIB


@pytest.mark.parametrize(("card", "sizes"), [(7.5, (3, 4)), (8.8, (4, 6))])
def test_where_slots_are_dear_most_of_them_run_sequences(card, sizes):
    plan = planned(Toy(per_slot=13 * MIB, per_cell=KIB), card, ctx_size=16_384)
    assert (plan.parallel, plan.slots) == sizes


def test_a_main_gpu_that_is_full_has_no_layers_to_give_away():
    assert planned(Toy(), 0.5, 24, host=0.3, main_gpu=0).placement.split == (0, 33)


def test_the_operators_choice_holds():
    def gpus(**chosen):
        return planned(Toy(), 80, 80, mac=50, **chosen).placement.gpus

    assert gpus() == gpus(devices=["CUDA*", "CUDA0"]) == ("CUDA0", "CUDA1")
    assert gpus(devices=["cuda1"]) == gpus(split_mode="none", main_gpu=1) == ("CUDA1",)
    assert gpus(devices=["CPU"], n_gpu_layers=99) == gpus(n_gpu_layers=0) == ()
    assert planned(Toy(), 80, 80, tensor_split=[3, 1]).placement.split == (3, 1)
    assert layers_on_gpus(Toy(), 80, n_gpu_layers=3) == (3, 0)
    forced = planned(Toy(), 6, n_gpu_layers=-1)
    assert (forced.placement.gpu_layers, forced.ctx_size < 16_384) == (33, True)
    plan = planned(Toy(), ctx_size=1000, kv_size=3000, parallel=255)
    assert (plan.ctx_size, plan.kv_size, plan.parallel, plan.slots) == (1000, 3000, 255, 256)


@pytest.mark.parametrize(
    ("chosen", "complaint"),
    [
        ({"devices": ["CUDA"]}, "The devices are: CUDA0, CPU"),
        ({"main_gpu": 1}, "counts from 0 among these: CUDA0"),
        ({"tensor_split": [1, 1]}, "2 shares for these: CUDA0"),
        ({"n_gpu_layers": 99, "ctx_size": 65_536}, r"needs 12\.2 GiB on CUDA0, but 8\.0 GiB"),
        ({"devices": ["CPU"], "kv_size": 2**20}, r"needs 132\.4 GiB on CPU, but 64\.0 GiB"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_figures(chosen, complaint):
    with pytest.raises(ModelError, match=complaint):
        planned(Toy(), 8, **chosen)


def test_only_the_devices_that_a_model_may_use_are_asked_for_their_memory():
    devices, asked = [device("CPU", "cpu", 8), *(device(f"CUDA{n}", "gpu", 8) for n in "012")], []
    find_rooms(Load("model", devices=["CUDA1"]), devices, lambda each: asked.append(each) or each)
    assert [each.name for each in asked] == ["CPU", "CUDA1"]
