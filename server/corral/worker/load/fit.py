"""Choosing the placement and the sizes that the settings leave open.

The choice is a pure function of the free memory and of an oracle, which says what a plan would
take on each device. Memory goes to these, in order: a useful context, layers on GPUs, their
experts, a longer context, an optional drafter, slots, cells for more than one context, and a
recurrent model's states for drafts.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from corral.backends.llama.context import MAX_SLOTS
from corral.backends.llama.devices import HOST
from corral.errors import ModelError
from corral.modelinfo.footprint import SMALLEST_KV, USEFUL_CONTEXT, fewest_slots
from corral.protocol import Load
from corral.worker.load.plan import Placement, Plan, Usage
from corral.worker.load.rooms import Rooms

Oracle: TypeAlias = Callable[[Plan], Usage]
_Limits: TypeAlias = dict[str, float]
"""The most bytes that a plan may take from each room. A room that is left out has no limit."""

_CELL_STEP = 256
_SPARE_SLOTS = 32
"""The fewest finished sequences that the cache should have slots for."""
_SLOT_BYTES = 192 * 2**20
"""The context leaves this much in each room, so that a long one does not cost all batching."""
_CRAMPED_SLOT_SHARE = 0.125
"""A context that is shorter than a useful one leaves slots only this share of its memory."""
_MODEST_PARALLEL = 4
"""Until this many sequences can run at once, only one slot is kept back for finished ones."""
_HOST_SHARE, _UNIFIED_SHARE, _HOST_SLOT_SHARE = 0.5, 0.8, 0.125
"""The host has other users, so a context, one on an integrated GPU, and slots get these shares."""
_STATE_PER_WEIGHT = 4
"""A GPU's cells beyond one context take at most this many times the bytes of the weights."""
_COSTLY_LISTS_SHARE, _CHEAP_LISTS_BYTES = 0.25, 2**28
"""Cell lists are given up if they take more than this share of the state, and these bytes."""
_BALANCING_MOVES = 8


class _Policy(NamedTuple):
    parallel: int
    contexts: int
    """How many sequences of full length are worth having room for."""
    most_cells: int
    """More cells than this are taken only for a single context."""


_HOST = _Policy(parallel=64, contexts=2, most_cells=65_536)
_GPU = _Policy(parallel=128, contexts=32, most_cells=1_048_576)


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a model leaves to be chosen."""

    layers: int
    """This counts the output layer too."""
    longest: int
    """The longest context that the model and its settings allow."""
    trained: int
    """The longest context that the model allows, whatever `ctx_size` is."""
    generates: bool = True
    has_experts: bool = False
    has_window: bool = False
    """Whether its sliding-window layers can be kept at the size of a window."""
    drafter: Literal["optional", "required"] | None = None
    wants_undo: bool = False
    """Whether it is recurrent, and so takes drafts only with more states in each slot."""

    @property
    def useful(self) -> int:
        return min(self.longest, USEFUL_CONTEXT)


class Fit(NamedTuple):
    plan: Plan
    usage: Usage
    is_paged: bool
    """Whether the host's weights do not fit, and so are read from the file as they are needed."""


def fit(spec: Load, demand: Demand, rooms: Rooms, oracle: Oracle) -> Fit:
    return _Fitter(spec, demand, rooms, oracle).fit()


def _last_fitting(options: Sequence[int], attempt: Callable[[int], Plan | None]) -> Plan | None:
    """The plan for the last option that fits. None fits after one that does not."""
    attempt = cache(attempt)
    if not options or attempt(options[-1]):  # The usual case takes a single dry run.
        return attempt(options[-1]) if options else None
    end = bisect_left(options, True, hi=len(options) - 1, key=lambda each: not attempt(each))
    return attempt(options[end - 1]) if end else None


def _cell_counts(least: int, most: int) -> list[int]:
    return [*range(least, most, _CELL_STEP), most] if least <= most else []


class _Fitter:
    def __init__(self, spec: Load, demand: Demand, rooms: Rooms, oracle: Oracle) -> None:
        self._spec, self._demand, self._rooms = spec, demand, rooms
        self._oracle = cache(oracle)
        self._is_paged = False
        self._has_fixed_context = bool(spec.ctx_size or spec.kv_size)
        self._whole: _Limits = {name: room.free - room.margin for name, room in rooms.items()}
        for_slots = _SLOT_BYTES * demand.generates
        self._for_context = {name: most - for_slots for name, most in self._whole.items()}

    def fit(self) -> Fit:
        plan = self._placed(self._useful_plan())
        smallest = replace(plan, ctx_size=min(plan.ctx_size, SMALLEST_KV), kv_size=SMALLEST_KV)
        can_page = self._spec.use_mmap is not False and not self._spec.use_mlock
        self._is_paged = can_page and not self._settled(smallest, {HOST: self._whole[HOST]})
        useful = self._settled(plan, self._for_context)
        plan = self._grown(useful) if useful and not self._is_paged else self._cramped(plan)
        return Fit(plan, self._oracle(plan), self._is_paged)

    def _useful_plan(self) -> Plan:
        """The whole model on its GPUs, with a useful context and no more."""
        spec, demand = self._spec, self._demand
        context = demand.longest if self._has_fixed_context else demand.useful
        slots = fewest_slots(spec.parallel)
        layers = demand.layers if spec.n_gpu_layers in (None, -1) else spec.n_gpu_layers or 0
        plan = Plan(
            self._placement(min(layers, demand.layers), spec.n_cpu_moe or 0),
            ctx_size=context,
            kv_size=spec.kv_size or context,
            parallel=self._parallel_in(slots),
            slots=slots,
            swa_full=bool(spec.swa_full) or not demand.has_window,
            drafts=demand.drafter == "required",
        )
        return replace(plan, cell_lists=not (plan.placement.gpus and self._lists_are_costly(plan)))

    def _lists_are_costly(self, plan: Plan) -> bool:
        """Metal reserves a copy of a layer's keys and values for the list of every slot."""
        listed = replace(self._with_slots(plan, self._wanted_slots(plan)), swa_full=True)
        both = self._oracle(listed), self._oracle(replace(listed, cell_lists=False))
        with_lists, without = (sum(each.compute for each in usage.values()) for usage in both)
        state = sum(each.state for each in both[0].values())
        return with_lists - without > max(_COSTLY_LISTS_SHARE * state, _CHEAP_LISTS_BYTES)

    def _placement(self, layers: int, host_experts: int) -> Placement:
        """The layers are split as the settings say, or else as the GPUs' free memory is."""
        spec, gpus = self._spec, self._rooms.gpus
        if not (gpus and layers):
            return Placement()
        roomiest = max(gpus, key=self._for_context.__getitem__)
        main = roomiest if spec.main_gpu is None or len(gpus) == 1 else gpus[spec.main_gpu]
        given = spec.tensor_split if len(gpus) > 1 else []
        gpus = tuple(gpu for gpu in gpus if given or gpu == main or self._for_context[gpu] > 0)
        rooms = [max(self._for_context[gpu], 1) for gpu in gpus]
        ends = [round(layers * sum(rooms[:end]) / sum(rooms)) for end in range(len(gpus) + 1)]
        counts = [ends[at + 1] - ends[at] for at in range(len(gpus))]
        split = given + [0] * (len(gpus) - len(given)) if given else counts
        host_experts = min(host_experts, self._demand.layers - 1) * self._demand.has_experts
        return Placement(gpus, layers, tuple(split), main, host_experts)

    def _placed(self, plan: Plan) -> Plan:
        """Move experts to the host, and then whole layers, until the rest fits on the GPUs.

        A full host moves nothing, since what left a GPU would only add to it.
        """
        spec, layers = self._spec, self._demand.layers
        limits = {gpu: self._for_context[gpu] for gpu in self._rooms.gpus}

        def attempt(gpu_layers: int, host_experts: int) -> Plan | None:
            placement = self._placement(gpu_layers, host_experts)
            return self._settled(replace(plan, placement=placement), limits)

        if whole := self._settled(plan, limits):
            return whole
        if spec.n_gpu_layers is not None:
            return plan
        experts = spec.n_cpu_moe or 0
        if self._demand.has_experts and spec.n_cpu_moe is None:
            if found := _last_fitting(range(layers - 1, 0, -1), lambda n: attempt(layers, n)):
                return found
            experts = layers - 1
        found = _last_fitting(range(1, layers), lambda count: attempt(count, experts))
        return found or replace(plan, placement=Placement(), cell_lists=True)

    def _cramped(self, plan: Plan) -> Plan:
        """The plan for a model that has no room to spare, or none for a useful context."""
        spec = self._spec
        if not self._has_fixed_context:
            smallest, limits = self._with_context(plan, SMALLEST_KV), {}
            for name, taken in self._taken(smallest).items():
                for_slots = _CRAMPED_SLOT_SHARE * (self._whole[name] - taken)
                limits[name] = max(self._whole[name] - for_slots, self._for_context[name])
            contexts = _cell_counts(smallest.ctx_size, plan.ctx_size)
            plan = self._longest(plan, contexts, limits) or smallest
        is_fixed = spec.parallel or self._has_fixed_context
        for name, taken in self._taken(plan).items():
            if is_fixed and taken > (free := self._rooms[name].free):
                raise ModelError(
                    f"With {plan.kv_size} tokens of KV memory in {plan.parallel} slots it needs "
                    f"{taken / 2**30:.1f} GiB on {name}, but {free / 2**30:.1f} GiB is free. Lower "
                    f"{'n_gpu_layers, ' * (name != HOST)}kv_size, ctx_size or parallel."
                )
        return self._with_most_slots(plan, self._whole) if self._demand.generates else plan

    def _grown(self, plan: Plan) -> Plan:
        """Spend this model's share of the memory that a useful context leaves."""
        taken, limits, for_slots = self._taken(plan), {}, {}
        host_share = _UNIFIED_SHARE if self._is_unified(plan) else _HOST_SHARE
        for name, room in self._rooms.items():
            spare = max(self._for_context[name] - taken[name] - room.awaited, 0) / room.sharers
            limits[name] = taken[name] + spare * (host_share if name == HOST else 1)
            for_slots[name] = _SLOT_BYTES + (name == HOST) * _HOST_SLOT_SHARE * spare
        plan = self._with_longest_context(plan, limits)
        if not self._demand.generates:
            return plan
        if self._demand.drafter == "optional":
            unawaited = {n: most - self._rooms[n].awaited for n, most in self._for_context.items()}
            plan = self._settled(replace(plan, drafts=True), unawaited) or plan
        half = self._half(plan, limits)
        plan = self._with_most_slots(plan, {name: half[name] + for_slots[name] for name in half})
        if plan.ctx_size == self._demand.longest:
            plan = self._with_more_cells(plan, self._half(plan, limits))
        else:
            # The context gets the room that was set aside for slots and that they did not take.
            wider = {name: most + _SLOT_BYTES for name, most in limits.items()}
            contexts = _cell_counts(plan.ctx_size, self._demand.longest)
            plan = self._longest(plan, contexts, wider) or plan
        if self._demand.wants_undo and not plan.drafts:
            for_undo = {n: most + _SLOT_BYTES for n, most in self._half(plan, limits).items()}
            return self._settled(replace(plan, undoes=True), for_undo) or plan
        return plan

    def _half(self, plan: Plan, limits: _Limits) -> _Limits:
        """Limits that let `plan` grow by half of what these would, which leaves some for others."""
        taken = self._taken(plan)
        return {name: (taken[name] + max(most, taken[name])) / 2 for name, most in limits.items()}

    def _with_longest_context(self, plan: Plan, limits: _Limits) -> Plan:
        longest = self._demand.longest
        if self._spec.swa_full is None:
            at_full_length = replace(self._with_context(plan, longest), swa_full=True)
            if found := self._settled(at_full_length, limits):
                return found
        return self._longest(plan, _cell_counts(plan.ctx_size, longest), limits) or plan

    def _longest(self, plan: Plan, contexts: list[int], limits: _Limits) -> Plan | None:
        return _last_fitting(contexts, lambda n: self._settled(self._with_context(plan, n), limits))

    def _with_context(self, plan: Plan, tokens: int) -> Plan:
        tokens = min(tokens, self._demand.longest)
        return replace(plan, ctx_size=tokens, kv_size=self._spec.kv_size or tokens)

    def _policy(self, plan: Plan) -> _Policy:
        is_whole = plan.placement.gpu_layers == self._demand.layers
        return _GPU if is_whole and not self._is_unified(plan) else _HOST

    def _is_unified(self, plan: Plan) -> bool:
        return any(self._rooms[gpu].is_unified for gpu in plan.placement.gpus)

    def _wanted_slots(self, plan: Plan) -> int:
        parallel = self._spec.parallel or self._policy(plan).parallel
        return min(parallel + max(parallel, _SPARE_SLOTS), MAX_SLOTS)

    def _with_slots(self, plan: Plan, slots: int) -> Plan:
        return replace(plan, slots=slots, parallel=self._parallel_in(slots))

    def _parallel_in(self, slots: int) -> int:
        return self._spec.parallel or max(slots // 2, min(slots - 1, _MODEST_PARALLEL))

    def _with_most_slots(self, plan: Plan, limits: _Limits) -> Plan:
        counts = range(plan.slots + 1, self._wanted_slots(plan) + 1)
        found = _last_fitting(counts, lambda n: self._settled(self._with_slots(plan, n), limits))
        return found or plan

    def _with_more_cells(self, plan: Plan, limits: _Limits) -> Plan:
        if self._spec.kv_size:
            return plan
        policy, usage = self._policy(plan), self._oracle(plan)
        for gpu in plan.placement.gpus:  # A small model must not take a whole card.
            most = usage[gpu].total + _STATE_PER_WEIGHT * usage[gpu].weights if gpu in usage else 0
            limits = limits | {gpu: min(limits[gpu], most)}
        # An RPC device's dry runs hold only up to the trained length (see `DryRun`).
        contexts = 1 if self._spec.rpc else policy.contexts
        wanted = min(contexts * self._demand.trained, plan.slots * plan.ctx_size, policy.most_cells)
        counts = _cell_counts(plan.kv_size, wanted)
        found = _last_fitting(counts, lambda n: self._settled(replace(plan, kv_size=n), limits))
        return found or plan

    def _taken(self, plan: Plan) -> dict[str, int]:
        usage = self._oracle(plan)
        taken = self._rooms.taken(usage)
        taken[HOST] -= usage[HOST].weights * self._is_paged
        return taken

    def _settled(self, plan: Plan, limits: _Limits) -> Plan | None:
        """`plan` if it fits, with layers moved between its GPUs if it fits only so."""
        placement = plan.placement
        limits = {name: min(most, self._whole[name]) for name, most in limits.items()}
        may_move = not self._spec.tensor_split and self._spec.split_mode == "layer"
        for _ in range(_BALANCING_MOVES):
            taken = self._taken(plan)
            slack = {name: most - taken[name] for name, most in limits.items() if taken[name]}
            if min(slack.values(), default=0) >= 0:
                return plan
            left = [max(limits[gpu], 0) - taken[gpu] for gpu in placement.gpus if gpu in limits]
            if not (may_move and left and min(left) < 0 < sum(left)):
                break
            split, giver = list(plan.placement.split), left.index(min(left))
            layers = math.ceil(-left[giver] / taken[placement.gpus[giver]] * split[giver])
            moved = min(layers, split[giver])
            split[giver] -= moved
            split[left.index(max(left))] += moved
            plan = replace(plan, placement=replace(placement, split=tuple(split)))
        return None
