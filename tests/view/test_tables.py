from mupkit.view.tables import common_name, group_repeats


def test_blocks_and_experts_are_grouped_and_unlike_layers_are_not():
    layers = ["fc1", "fc2", *(f"experts.{expert}.up" for expert in range(8))]
    names = [f"block_{block}.{layer}" for block in range(12) for layer in layers]
    groups = group_repeats(names, str, lambda name: name == "block_7.fc2")
    assert {common_name(group): len(group) for group in groups} == {
        "block_*.fc1": 12,
        "block_*.fc2": 11,
        "block_7.fc2": 1,
        "block_*.experts.*.up": 96,
    }
