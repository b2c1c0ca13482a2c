"""The NPU's own compiler, which needs no chip. `make test-npu` runs this. Nothing is executed."""

import functools
from pathlib import Path

import pytest

from intel_spec.models.families import FAMILIES
from intel_spec.models.storage.bundle import open_bundle
from intel_spec.routing.info import read_info
from intel_spec.routing.objections import to_device
from support.tiny import save_checkpoint, text_config
from vendors import wine

METEOR_LAKE, LUNAR_LAKE, PANTHER_LAKE = PLATFORMS = "3720", "4000", "5010"
REFUSED = "qwen4", "nemotron_h", "granitemoehybrid", "glm4", "sdar"
FORMATS = [{"weight_format": name} for name in ("int8", "fp16", "fp32")]
FORMATS += [{"weight_format": "int4", "group_size": -1}]
# This compiler finds no order for their operations. The chip itself uses its driver's.
PAST_METEOR_LAKES_SCHEDULER = [("gemma4_text", {}), ("gemma4_unified_text", {})]
PAST_METEOR_LAKES_SCHEDULER += [("llama", {"weight_format": name}) for name in ("fp16", "fp32")]


@pytest.fixture
def accepted(tmp_path):
    """Counts the models of these bundles that the compiler takes, up to its first refusal."""

    def compile_all(platform, *bundles):
        script = Path(__file__).with_name("compile_for_npu.py")
        _, out, messages = wine.run(script, platform, *bundles, cache=tmp_path)
        print(out, messages)
        return out.count("accepted ")

    return compile_all


@pytest.fixture(scope="module")
def wide_and_deep(tmp_path_factory):
    return functools.cache(
        lambda family: save_checkpoint(tmp_path_factory.mktemp(family), family, **sizes_of(family))
    )


def sizes_of(family):
    """Each row has two groups, and there are enough layers for NPUW to find their pattern.

    For Meteor Lake, this compiler refuses two key-value heads too.
    """
    usual, sizes = text_config(family), {"hidden_size": 256, "num_hidden_layers": 6}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4}
    if "layer_types" in usual:
        sizes["layer_types"] = usual["layer_types"][:2] * 3
    if family == "muse_glimmer_text":  # two of whose layers have no RoPE
        sizes["num_hidden_layers"] = 8
    widths = (
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
        "hidden_size_per_layer_input",
    )
    sizes |= {name: 256 for name in widths if name in usual}
    return sizes | ({"head_dim": 64} if usual.get("head_dim") == 48 else {})


@pytest.mark.parametrize("platform", PLATFORMS)
def test_each_family_and_each_weight_format_compiles(wide_and_deep, exported, accepted, platform):
    cases = [(family, {}) for family in FAMILIES if not family.startswith(REFUSED)]
    cases += [("llama", each) for each in FORMATS]
    refused = PAST_METEOR_LAKES_SCHEDULER if platform == METEOR_LAKE else []
    cases = [each for each in cases if each not in refused]

    def bundle(family, form):
        return exported(wide_and_deep(family), device="npu", max_context=128, **form)

    count = accepted(platform, *(bundle(*each) for each in cases))
    assert count == len(cases), cases[count]
    assert not [each for each in refused if accepted(platform, bundle(*each))]


def test_groups_as_wide_as_a_row_do_not_compile(wide_and_deep, exported, accepted):
    bundle = exported(wide_and_deep("llama"), weight_format="int4", group_size=256, sym=True)
    assert to_device("npu", read_info(open_bundle(bundle).target))
    assert not accepted(LUNAR_LAKE, bundle)


def test_smollm2_compiles_with_its_draft_at_the_default_context(exported, accepted):
    target, draft = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
    assert accepted(LUNAR_LAKE, exported(target, draft_model=draft, device="npu")) == 2
