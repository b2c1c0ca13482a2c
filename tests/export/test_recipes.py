import pytest

from intel_spec import SpeculativeModelForCausalLM, export_bundle
from intel_spec.errors import UsageError
from intel_spec.export.planning.recipes import resolve_options, shipped_recipes
from support.checks import manifest_of, new_ids

# Tiny models stand in for each recipe's own, with what their size changes.
STAND_INS = {
    "smollm2-cpu": ("llama", {"draft_vocab_size": 200}),
    "qwen3-8b-core-ultra": ("qwen3", {"prune_layers": 1, "heal_tokens": 400}),
    "qwen3-8b-core-ultra-ready": ("qwen3", {}),
    "llama-3.1-8b-gaudi": ("llama", {"max_context": 256, "max_batch": 1}),
    "qwen3-8b-eagle3": ("qwen3", {}),
    "llama-3.1-8b-eagle3": ("llama", {}),
    "starcoder-xeon": ("gpt_bigcode", {"num_samples": 2}),
}


@pytest.mark.parametrize("name", shipped_recipes())
@pytest.mark.slow
def test_each_recipe_makes_a_working_bundle(name, checkpoint, exported, tmp_path):
    model_type, overrides = STAND_INS[name]
    source = checkpoint(model_type, **({"head_dim": 32} if model_type == "qwen3" else {}))
    source = exported(source) if name.endswith("ready") else source
    export_bundle(
        tmp_path, recipe=name, model=source, draft_model=source, report=False, **overrides
    )
    asked = resolve_options({"recipe": name}).target_quantization.weight_format
    assert manifest_of(tmp_path)["target"]["quantization"]["weight_format"] == asked
    model = SpeculativeModelForCausalLM.from_pretrained(tmp_path)
    assert new_ids(model, [5, 6], max_new_tokens=80, num_assistant_tokens=2)[1].accepted_tokens > 0


def test_flags_override_a_recipe_and_what_hangs_on_it():
    flags = {"weight_format": "int8", "drop_layers": "3,5-6", "heal_tokens": 9}
    options = resolve_options({"recipe": "qwen3-8b-core-ultra", **flags})
    assert (options.group_size, options.prune_layers, options.heal_minutes) == (None, None, None)
    assert (options.model, options.dropped_layers) == ("Qwen/Qwen3-8B", [3, 5, 6])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_recipe_finds_files_beside_it(tmp_path, encoding):
    (tmp_path / "text.txt").touch()
    text = 'model = "a/b"\nweight_format = "int4"\nsym = true\ndataset = "text.txt"\n'
    (tmp_path / "mine.toml").write_text(text, encoding=encoding, newline="\r\n")
    options = resolve_options({"recipe": tmp_path / "mine.toml", "sym": False})
    assert (options.model, options.sym, options.dataset) == (
        "a/b",
        False,
        str(tmp_path / "text.txt"),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prune-layer = 3", "Did you mean prune_layers"),
        ('sym = "yes"', "true or false"),
        ("model = ", "not valid TOML"),
        ("", "sets nothing"),
        ("trust-remote-code = true", "may not set"),
        (None, "There is no recipe .* smollm2-cpu"),
    ],
)
def test_a_bad_recipe_is_refused(tmp_path, text, message):
    if text is not None:
        (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        resolve_options({"recipe": tmp_path / "mine.toml"})
