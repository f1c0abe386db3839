import pytest

from mupkit.trace.identity import Pairing, TensorId, stand_ins


def model(*blocks, stack="blocks.{}", head="head"):
    """Each block maps a path to a shape."""
    shapes = {"0.weight": (8, 3)}
    for index, block in enumerate(blocks, 1):
        shapes |= {f"{stack.format(index)}.{path}": shape for path, shape in block.items()}
    return shapes | {f"{head}.weight": (5, 8)}


MLP = {"1.weight": (32, 8), "3.weight": (8, 32)}
DENSE = {"attention.weight": (8, 8), "mlp.weight": (32, 8)}
SPARSE = {"attention.weight": (8, 8), "experts.weight": (4, 32, 8)}


@pytest.mark.parametrize("stack", ["blocks.{}", "block_{}", "stages.0.blocks.{}", "{}"])
def test_added_block_takes_the_last_ones_layers_path_by_path(stack):
    pairing = Pairing(model(*[MLP] * 4, stack=stack), model(MLP, MLP, stack=stack), 2)
    for block, partner in ((1, 1), (2, 2), (4, 2)):
        for path in MLP:
            name = f"{stack.format(block)}.{path}"
            assert pairing.counterparts[name] == f"{stack.format(partner)}.{path}"
            assert pairing.ids[name] == TensorId(stack.rpartition(".")[0], block - 1, path)
    assert len(pairing.ids) == 8


@pytest.mark.parametrize("growth", [1, 2])
def test_readout_is_found_though_its_number_changes(growth):
    deep = model(*[MLP] * 4, stack="{}", head="5")
    deep = {name: tuple(size * growth for size in shape) for name, shape in deep.items()}
    pairing = Pairing(deep, model(MLP, stack="{}", head="2"))
    assert (pairing.counterparts["5.weight"], pairing.counterparts["0.weight"]) == (
        "2.weight",
        "0.weight",
    )
    assert pairing.counterparts["2.3.weight"] == "1.3.weight"
    assert "5.weight" not in pairing.ids


def test_first_block_of_another_kind_is_a_block_and_keeps_its_own_counterpart():
    pairing = Pairing(model(DENSE, SPARSE, SPARSE, SPARSE), model(DENSE, SPARSE), 2)
    assert pairing.counterparts["blocks.1.attention.weight"] == "blocks.1.attention.weight"
    assert pairing.counterparts["blocks.4.attention.weight"] == "blocks.2.attention.weight"
    assert pairing.ids["blocks.1.mlp.weight"].block == 0


def test_two_like_children_for_each_unit_of_depth_keep_their_turns():
    layer = {"weight": (8, 8)}
    pairing = Pairing(model(*[layer] * 8), model(*[layer] * 4), added_depth=2)
    partners = [pairing.counterparts[f"blocks.{index}.weight"] for index in (5, 6, 7, 8)]
    assert partners == ["blocks.3.weight", "blocks.4.weight"] * 2


def test_layer_that_only_the_wider_model_has_is_left_unpaired():
    narrow = {"first.weight": (8, 3), "head.weight": (5, 8)}
    wide = {"first.weight": (16, 3), "spare.weight": (16, 16), "head.weight": (5, 16)}
    assert Pairing(wide, narrow).counterparts == {name: name for name in narrow}


def test_modules_without_tensors_follow_their_block():
    pairing = Pairing(model(*[MLP] * 3), model(MLP))
    wanted = ["blocks.3.softmax#2", "blocks.3.other"]
    assert pairing.modules(wanted, ["blocks.1.softmax#2"]) == {wanted[0]: "blocks.1.softmax#2"}


def test_unreached_expert_stands_by_the_same_layer_of_reached_ones():
    shapes = {f"experts.{e}.{layer}.weight": (8, 8) for e in range(3) for layer in (0, 2)}
    reached = [name for name in shapes if not name.startswith("experts.1")]
    assert stand_ins(shapes, reached) == {
        f"experts.1.{layer}.weight": [f"experts.{e}.{layer}.weight" for e in (0, 2)]
        for layer in (0, 2)
    }
