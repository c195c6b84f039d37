"""MemoryPlanner selects the fastest plan within its limit and the user's settings."""

import pytest

from asr_ft.config.schema import MemoryConfig
from asr_ft.models.base import ActivationSize
from asr_ft.training.arguments import ALL_LAYERS
from asr_ft.training.memory_planner import TILE_POSITIONS, USABLE_FRACTION, MemoryPlan, MemoryPlanner

LAYER_COUNT = 4
LENGTHS = [2 * TILE_POSITIONS]
STATIC_BYTES = 1_000_000


class FakeSpec:
    """Per position, each layer saves 100 elements: 60 in its MLP, and 10 under checkpointing.

    With a working set of 1.5 times the saved elements, the peak per position for LENGTHS is 450 without checkpointing,
    and 360, 270 and 180 with 1, 2 and 3 checkpointed layers. With all 4, it is 135 if tiled, and 105 if also offloaded.
    """

    def __init__(self, mlp_elements=60, loss_bytes=0):
        self.mlp_elements = mlp_elements
        self.loss_bytes = loss_bytes

    def estimate_activation_sizes(self, lengths, device):
        position_count = sum(lengths)
        sizes = (100 * position_count, 10 * position_count, self.mlp_elements * position_count)
        return [ActivationSize(f"layers.{index}", *sizes) for index in range(LAYER_COUNT)]

    def estimate_loss_bytes(self, itemsize):
        return self.loss_bytes


def convert_to_bytes(elements_per_position):
    return round(elements_per_position * sum(LENGTHS) / USABLE_FRACTION)


def create_planner(limit_per_position, spec=None, can_offload=True, has_dropout=False, **memory_settings):
    return MemoryPlanner(
        spec or FakeSpec(),
        MemoryConfig(**memory_settings),
        itemsize=1,
        can_offload=can_offload,
        limit_bytes=STATIC_BYTES + convert_to_bytes(limit_per_position),
        has_dropout=has_dropout,
        static_bytes=STATIC_BYTES,
    )


@pytest.mark.parametrize(
    ("limit_per_position", "expected"),
    [
        (450, MemoryPlan()),
        (449, MemoryPlan(1)),
        (360, MemoryPlan(1)),
        (359, MemoryPlan(2)),
        (180, MemoryPlan(3)),
        (179, MemoryPlan(4, tile_mlp=True)),
        (134, MemoryPlan(4, tile_mlp=True, offload_activations=True)),
    ],
)
def test_select_plan_returns_the_fastest_plan_that_fits(limit_per_position, expected):
    assert create_planner(limit_per_position).select_plan(LENGTHS) == expected


def test_select_plan_returns_the_smallest_plan_if_none_fits():
    assert create_planner(1).select_plan(LENGTHS) == MemoryPlan(4, tile_mlp=True, offload_activations=True)


def test_select_plan_recomputes_less_for_a_shorter_batch():
    assert create_planner(225).select_plan([sum(LENGTHS) // 2]) == MemoryPlan()


def test_select_plan_accounts_for_dropout():
    assert create_planner(450, has_dropout=True).select_plan(LENGTHS) == MemoryPlan(2)


def test_select_plan_accounts_for_the_loss():
    spec = FakeSpec(loss_bytes=50 * sum(LENGTHS))
    assert create_planner(450, spec).select_plan(LENGTHS) == MemoryPlan(1)


@pytest.mark.parametrize(
    ("memory_settings", "expected"),
    [
        ({"checkpoint_layers": 2}, MemoryPlan(2)),
        ({"checkpoint_layers": ALL_LAYERS}, MemoryPlan(4)),
        ({"tile_mlp": True}, MemoryPlan(4, tile_mlp=True)),
        ({"offload": True}, MemoryPlan(4, offload_activations=True)),
        ({"checkpoint_layers": 1, "tile_mlp": True}, MemoryPlan(1, tile_mlp=True)),
    ],
    ids=str,
)
def test_enabled_setting_applies_with_ample_memory(memory_settings, expected):
    assert create_planner(1000, **memory_settings).select_plan(LENGTHS) == expected


@pytest.mark.parametrize(
    ("memory_settings", "expected"),
    [
        ({"checkpoint_layers": 1}, MemoryPlan(1, tile_mlp=True, offload_activations=True)),
        ({"tile_mlp": False}, MemoryPlan(4, offload_activations=True)),
        ({"offload": False}, MemoryPlan(4, tile_mlp=True)),
    ],
    ids=str,
)
def test_restrictive_setting_applies_with_too_little_memory(memory_settings, expected):
    assert create_planner(1, **memory_settings).select_plan(LENGTHS) == expected


def test_offloading_needs_device_support():
    assert not create_planner(1, can_offload=False, offload=True).select_plan(LENGTHS).offload_activations


def test_tiling_needs_a_tileable_mlp():
    assert not create_planner(1, FakeSpec(mlp_elements=0)).select_plan(LENGTHS).tile_mlp


def test_min_activation_bytes_are_those_of_the_smallest_plan():
    assert create_planner(1000).estimate_min_activation_bytes(LENGTHS) == convert_to_bytes(105)


def test_peak_bytes_include_the_static_bytes():
    assert create_planner(300).estimate_peak_bytes(LENGTHS) == STATIC_BYTES + convert_to_bytes(270)


@pytest.mark.parametrize(("limit_per_position", "expected"), [(901, True), (899, False)])
def test_graph_headroom_needs_twice_the_activations(limit_per_position, expected):
    assert create_planner(limit_per_position).has_graph_headroom(LENGTHS) == expected


def test_reduce_limit_steps_through_the_plans_until_none_remains():
    planner = create_planner(1000)
    plans = []
    while planner := planner.reduce_limit(LENGTHS):
        plans.append(planner.select_plan(LENGTHS))
    checkpointing_plans = [MemoryPlan(1), MemoryPlan(2), MemoryPlan(3)]
    assert plans == [*checkpointing_plans, MemoryPlan(4, tile_mlp=True), MemoryPlan(4, True, offload_activations=True)]


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (MemoryPlan(), "no layers checkpointed"),
        (MemoryPlan(4, True, True), "4 layers checkpointed, tiled MLP, activations offloaded"),
    ],
)
def test_plan_description_lists_its_techniques(plan, expected):
    assert str(plan) == expected
