import contextlib

import pytest

from intel_spec import export_bundle
from intel_spec.export.conversion import piecewise


@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize("weight_format", ["int8", "int4"])
def test_rounding_in_pieces_writes_what_nncf_alone_does(
    checkpoint, tmp_path, monkeypatch, weight_format, sym
):
    def weights(name):
        monkeypatch.setenv("INTEL_SPEC_CACHE", str(tmp_path / f"{name}-cache"))
        options = {"weight_format": weight_format, "sym": sym, "report": False}
        folder = export_bundle(tmp_path / name, model=checkpoint(intermediate_size=384), **options)
        return (folder / "openvino_model.bin").read_bytes()

    pieces, real = [], piecewise._array
    monkeypatch.setattr(piecewise, "_array", lambda tensor: pieces.append(1) or real(tensor))
    monkeypatch.setattr(piecewise, "_PIECE_WEIGHTS", 96 * 128)
    in_pieces = weights("pieces")
    assert len(pieces) > 20
    monkeypatch.setattr(piecewise, "rounding_in_pieces", contextlib.nullcontext)
    assert in_pieces == weights("whole")
