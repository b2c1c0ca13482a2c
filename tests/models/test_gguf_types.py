"""Whole GGUF files with mixed types, with scales beside them, and with rotated weights."""

import itertools

import gguf
import numpy as np
import pytest
import scipy.linalg

from intel_spec import IntelSpecError, Session
from intel_spec.engines.base.conformance import logits_of
from intel_spec.models.gguf.quants import QUANTS
from support.blocks import dequantize, random_rows
from support.checks import FINE, assert_accepted_and_rejected, median_kl, open_runner
from support.gguf_families import save_family
from support.gguf_files import rewrite, save_gguf

pytestmark = pytest.mark.usefixtures("library")

TOKENS = list(range(20, 80))
BLOCK = 32


def distance(first, second, **options):
    return median_kl(
        logits_of(Session(first, **FINE).models.pair().target.runner, TOKENS),
        logits_of(Session(second, **options).models.pair().target.runner, TOKENS),
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    save_gguf(folder / "llama.gguf", "F32")
    save_gguf(folder / "tied.gguf", "F32", tie_word_embeddings=True)
    for architecture in "qwen35", "qwen35moe":
        save_family(folder / f"{architecture}.gguf", architecture)
    return lambda name: folder / f"{name}.gguf"


def twins(source, folder, change):
    """`change` gives a matrix's tensors, and the floats that they stand for."""
    changed = {}

    def ours(name, values):
        if values.ndim == 1 or "gate_inp" in name or values.shape[-1] % BLOCK:
            return {name: (values, "F32")}
        tensors, changed[name] = change(name, values)
        return tensors

    rewrite(source, folder / "ours.gguf", ours)
    rewrite(source, folder / "due.gguf", lambda n, values: {n: (changed.get(n, values), "F32")})
    return folder / "due.gguf", folder / "ours.gguf"


@pytest.mark.parametrize("half", [0, 1])
def test_every_type_runs_beside_others_and_speculates_exactly(files, tmp_path, half):
    kinds = itertools.cycle(list(QUANTS)[half::2])

    def change(name, values):
        rows = random_rows(kind := next(kinds), *values.shape)
        return {name: (rows, kind)}, dequantize(rows, kind)

    due, ours = twins(files("llama"), tmp_path, change)
    assert distance(due, ours) < 2e-3
    assert distance(due, ours, weight_format="fp32") < 1e-6
    session, options = Session(ours, draft_model=due), {"max_new_tokens": 150, "do_sample": True}
    options |= {"min_new_tokens": 150, "seed": 0}
    answer = session.generate("Hi", num_assistant_tokens=8, **options)
    assert answer.token_ids == session.generate("Hi", speculate=False, **options).token_ids
    assert_accepted_and_rejected(answer.stats)


@pytest.mark.parametrize("kind", ["NVFP4", "F8_E4M3"])
@pytest.mark.parametrize("source", ["llama", "qwen35moe"])
def test_the_scales_beside_a_tensor_are_applied(files, tmp_path, source, kind):
    """A stack has one for each expert."""
    random = np.random.default_rng(0)

    def change(name, values):
        if not name.startswith("blk") or values.shape[-1] % 64:
            return {name: (values, "F32")}, values
        rows = random_rows(kind, values[..., 0].size, values.shape[-1], random)
        scales = random.uniform(0.2, 1, values.shape[:-2] or 1).astype(np.float32)
        tensors = {
            name: (rows.reshape(*values.shape[:-1], -1), kind),
            name.replace("weight", "scale"): (scales, "F32"),
            name.replace("weight", "input_scale"): (scales, "F32"),
        }
        weights = dequantize(rows, kind).reshape(len(scales), -1) * scales[:, None]
        return tensors, weights.reshape(values.shape)

    due, ours = twins(files(source), tmp_path, change)
    assert distance(due, ours) < (2e-3 if kind == "NVFP4" else 1e-7)
    assert distance(due, ours, weight_format="fp32") < 1e-7


def rotate(source, file, changes=None, is_grouped=False):
    """Folds signs and a Hadamard transform into the matrices, as Bonsai's files have them."""
    shapes = {each.name: each.shape for each in gguf.GGUFReader(source).tensors}
    kinds = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down", "ssm_out", "output"
    names = [
        name
        for name, shape in shapes.items()
        if len(shape) > 1 and name.split(".")[-2].removesuffix("_exps") in kinds
    ]
    widths = sorted({int(shapes[name][0]) for name in names})
    signs = {width: np.random.default_rng(width).choice([-1, 1], width) for width in widths}

    def change(name, values):
        if is_grouped and "ssm_out" in name:  # from the order of four heads in turns to theirs
            values = values.reshape(len(values), 4, -1)[:, [0, 2, 1, 3]].reshape(values.shape)
        if name in (*names, "token_embd.weight"):
            blocks = (values * signs[values.shape[-1]]).reshape(-1, BLOCK)
            values = (blocks @ scipy.linalg.hadamard(BLOCK) / BLOCK**0.5).reshape(values.shape)
        return {name: (values.astype(np.float32), "F32")}

    is_tied = "output.weight" not in shapes
    keys = {
        "version": 2 if is_tied else 1,
        "tied_output": is_tied,
        "block_size": BLOCK,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": np.concatenate([*signs.values()]).tolist(),
        "weight_names": names,
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": is_grouped,
    } | (changes or {})
    rewrite(source, file, change, {f"prism.hadamard.{key}": value for key, value in keys.items()})
    return file


@pytest.mark.parametrize(
    ("source", "is_grouped"),
    [("llama", False), ("tied", False), ("qwen35", True), ("qwen35moe", False)],
)
def test_rotated_weights_give_the_logits_of_plain_ones(files, tmp_path, source, is_grouped):
    rotated = rotate(files(source), tmp_path / "a.gguf", is_grouped=is_grouped)
    assert distance(files(source), rotated, **FINE) < 1e-6
    assert distance(files(source), rotated, weight_format="fp32") < 1e-6


@pytest.mark.parametrize(
    "changes",
    [
        {"version": 3},
        {"block_size": 48},
        {"transform": "fourier"},
        {"tied_output": True},
        {"sign_values": [1, -1]},
        {"weight_names": ["blk.9.attn_q.weight"]},
        {"inverse_weight_names": ["output.weight"]},
        {"next_idea": 1},
    ],
)
def test_a_rotation_that_cannot_be_honoured_is_refused_by_its_key(files, tmp_path, changes):
    with pytest.raises(IntelSpecError, match=f"prism.hadamard.{next(iter(changes))}"):
        open_runner(rotate(files("llama"), tmp_path / "a.gguf", changes))


def test_a_type_of_a_fork_is_refused_by_its_tensor(files, tmp_path):
    whole, name = files("llama").read_bytes(), b"blk.1.ffn_up.weight"
    at = whole.index(name) + len(name) + 4 + 2 * 8
    (tmp_path / "a.gguf").write_bytes(whole[:at] + bytes([139]) + whole[at + 1 :])
    with pytest.raises(IntelSpecError, match=r"blk\.1\.ffn_up\.weight in type 139"):
        Session(tmp_path / "a.gguf")


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_floats_run_as_they_are_but_a_draft_is_rounded(files, tmp_path, kind):
    def change(name, values):
        rows = gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)
        return {name: (rows, kind)}, dequantize(rows, kind)

    due, ours = twins(files("llama"), tmp_path, change)
    assert distance(due, ours) == 0
    models = Session(ours, draft_model=ours).models
    assert models.folder.gguf_files
    assert models.pair().draft.runner.model.packed.blob.size < ours.stat().st_size * 0.7
