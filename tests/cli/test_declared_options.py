"""Flags, signatures and warnings all follow from how an option is declared."""

import inspect

import pytest

import intel_spec
from intel_spec.cli.arguments.model import _loading_arguments
from intel_spec.cli.main import build_parser
from intel_spec.cli.serve import _options
from intel_spec.modeling.generation.keywords import ModelOptions
from intel_spec.routing.options import LoadOptions
from intel_spec.runtime.request.defaults import mention_idle

MODELS = [name for name in intel_spec.__all__ if name.startswith("SpeculativeModel")]


def parse(*words):
    return build_parser(words[0]).parse_args(words)


@pytest.mark.parametrize("name", ["Session", *MODELS])
def test_each_way_to_load_names_every_option_with_its_default(name):
    opener = getattr(intel_spec, name)
    parameters = inspect.signature(getattr(opener, "from_pretrained", opener)).parameters.values()
    named = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    declared = {
        name: None if each.default == {} else each.default
        for name, each in LoadOptions.declared().items()
    }
    assert named == declared | {"compile": True, "config": None}


def test_from_pretrained_passes_every_option_on():
    class Model(intel_spec.SpeculativeModelForCausalLM):
        _session_class = staticmethod(lambda _, **keywords: keywords)

        def __init__(self, keywords):
            self.keywords = keywords

    given = {name: object() for name in [*LoadOptions.declared(), "revision"]} | {"compile": False}
    assert Model.from_pretrained("x", **given).keywords == given


def test_the_flags_of_loading_keep_the_declared_defaults():
    given = _loading_arguments(parse("serve", "-m", "x"))
    assert LoadOptions.declared().keys() - given.keys() == {"torch_config"}
    assert LoadOptions(**given) == LoadOptions()


def test_each_form_of_flag_gives_its_value():
    arguments = parse(
        *("serve", "-m", "x", "--no-prefix-cache", "--lossy-via-sd", "0.6,0.2", "--no-draft-tree"),
        *("--ov-config", "A=1", "--ov-config", "B=2", "--cors-origin", "http://page.invalid"),
        *("--num-assistant-tokens-schedule", "heuristic_transient", "--api-key", "hush"),
    )
    loading, server = LoadOptions(**_loading_arguments(arguments)), _options(arguments)
    assert (loading.prefix_cache, loading.lossy_via_sd) == (False, [0.6, 0.2])
    assert (loading.ov_config, loading.max_batch) == ({"A": "1", "B": "2"}, None)
    assert (server.cors_origins, server.max_batch) == (["http://page.invalid"], 16)
    assert (server.api_key, "hush" in repr(server)) == ("hush", False)
    assert arguments.draft_tree is False
    assert arguments.num_assistant_tokens_schedule == "heuristic_transient"


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("serve -m x --port 70000", 2, "'70000' is not a whole number from 0 to 65535"),
        ("serve -m x --replicas 1", 1, "--replicas needs --ray"),
        ("serve -m x --kernels fast", 2, "invalid choice"),
        ("transcribe a.wav -m x --batch-size 17", 2, "from 1 to 16"),
        ("transcribe a.wav -m x --speakers 2", 1, "--speakers needs --diarize"),
        ("bench -m x --lengths 3 0", 2, "'0' is not a whole number above 0"),
        ("generate -m x -p Hi --top-p 2", 1, "top_p is 2.0"),
        ("generate -m x -p Hi --threads 0", 1, "threads is 0"),
        ("generate -m x -p Hi --no-speculate --prediction Ho", 1, "drafts nothing"),
        ("export -m x --ratio 2 out", 1, "--ratio is 2.0"),
    ],
)
def test_a_bad_flag_is_refused_before_any_model_is_sought(cli, words, status, message):
    found, _, err = cli(*words.split())
    assert found == status
    assert message in err


@pytest.mark.parametrize(
    ("given", "needed"),
    [
        ({"top_k": 5}, "do_sample=True"),
        ({"max_matching_ngram_size": 2}, "prompt_lookup_num_tokens"),
        ({"length_penalty": 2.0, "num_beams": 1}, "num_beams above 1"),
        ({"output_scores": True}, "return_dict_in_generate=True"),
        ({"top_k": 5, "do_sample": True, "length_penalty": 2.0, "num_beams": 2}, None),
        ({"top_k": 50}, None),
    ],
)
def test_an_idle_keyword_is_named_with_what_it_needs(caplog, given, needed):
    mention_idle({"top_p": 0.5} | given, given, ModelOptions)  # a checkpoint's own is not named
    expected = [f"{next(iter(given))} has no effect without {needed}."] if needed else []
    assert caplog.messages == expected
