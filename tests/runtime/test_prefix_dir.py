"""Prefixes that outlive their process."""

import stat

import pytest

from intel_spec import IntelSpecError, Session

PROMPT = [3 + n * 7 % 250 for n in range(300)]
PROMPT[140] = 2  # the end of a turn
pytestmark = pytest.mark.usefixtures("library")


def run(model, folder, prompt=PROMPT, use_cache=True, **options):
    """Gives all that the answer's arithmetic shows, and the tokens that it did not read."""
    with Session(model, prefix_dir=folder, **options) as session:
        answer = session.generate(prompt, max_new_tokens=12, logprobs=2, use_cache=use_cache)
    return (answer.token_ids, answer.logprobs), answer.stats.cached_tokens


def entries(folder):
    return sorted(folder.rglob("*.prefix"), key=lambda file: -file.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("model_type", "options", "again", "branched"),
    [
        ("llama", {}, 256, 192),
        ("llama", {"cache_format": "int8"}, 256, 192),
        ("qwen3_5_text", {}, 299, 141),
        ("gemma4_text", {}, 299, 141),
    ],
)
def test_a_restart_goes_on_from_the_folder_bit_for_bit(
    checkpoint, exported, tmp_path, model_type, options, again, branched
):
    model, branch = exported(checkpoint(model_type)), [*PROMPT[:200], 9, 9, 9]
    cold, cached = run(model, tmp_path, **options)
    assert cached == 0
    assert run(model, tmp_path, **options) == (cold, again)
    assert run(model, tmp_path, branch, **options) == (
        run(model, None, branch, **options)[0],
        branched,
    )
    modes = {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")}
    assert modes == {0o700, 0o600}


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_the_folder_adds_to_what_memory_holds(checkpoint, exported, tmp_path, model_type):
    cold, _ = run(model := exported(checkpoint(model_type)), tmp_path)
    with Session(model, prefix_dir=tmp_path) as session:
        session.generate(PROMPT[:150], max_new_tokens=2)
        answer = session.generate(PROMPT, max_new_tokens=12, logprobs=2)
    assert ((answer.token_ids, answer.logprobs), answer.stats.cached_tokens >= 256) == (cold, True)


def test_other_weights_or_arithmetic_find_nothing(bundle, noisy_draft, exported, tmp_path):
    run(bundle, tmp_path)
    assert run(exported(noisy_draft), tmp_path)[1] == 0
    for options in {"cache_format": "int8"}, {"activation_format": "int16"}:
        assert run(bundle, tmp_path, **options)[1] == 0
    assert run(bundle, tmp_path)[1] == 256


@pytest.mark.parametrize(("model_type", "kept"), [("llama", 64), ("qwen3_5_text", 0)])
@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "swapped"])
def test_a_damaged_entry_is_read_again(
    checkpoint, exported, tmp_path, caplog, model_type, kept, damage
):
    cold, _ = run(model := exported(checkpoint(model_type)), tmp_path)
    first, second, *_ = entries(tmp_path)
    data = second.read_bytes()
    flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
    damaged = {"flipped": flipped, "cut": data[:999], "empty": b"", "swapped": first.read_bytes()}
    second.write_bytes(damaged[damage])
    assert run(model, tmp_path) == (cold, kept)
    assert "is damaged" in caplog.text
    assert run(model, tmp_path)[1] >= 256


def test_the_bound_keeps_the_start_of_the_latest_text(bundle, tmp_path):
    run(bundle, tmp_path)
    size = 2.5 * entries(tmp_path)[0].stat().st_size / 1e9
    cached = [run(bundle, tmp_path, PROMPT[::-1], prefix_dir_size=size)[1] for _ in range(2)]
    assert (cached, len(entries(tmp_path))) == ([0, 128], 2)


def test_a_call_that_shares_nothing_leaves_nothing(bundle, tmp_path):
    run(bundle, tmp_path, use_cache=False)
    assert not entries(tmp_path)
    run(bundle, tmp_path)
    assert run(bundle, tmp_path, use_cache=False)[1] == 0


def test_what_cannot_be_kept_is_refused(bundle, tmp_path):
    (file := tmp_path / "file").touch()
    for folder, options, message in (
        (file, {}, "Cannot keep prefixes"),
        (tmp_path, {"prefix_cache": False}, "needs the prefix cache"),
        (tmp_path, {"kernels": "stock"}, "needs the executor"),
        (tmp_path, {"prefix_dir_size": 0}, "above 0"),
        (None, {"prefix_dir_size": 1}, "bounds a prefix_dir"),
    ):
        with pytest.raises(IntelSpecError, match=message):
            Session(bundle, prefix_dir=folder, **options)
