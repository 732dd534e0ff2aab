"""A user's names and strings never become code or paths."""

import numpy as np
import pytest

import rlx

MARK = "marked"
TEXT = f"../{MARK}\n\"\"\"'''{{}}%s\\ \0#\nraise SystemExit"


def test_names_and_strings_stay_out_of_kernels_and_file_names(
    device, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("RLX_CACHE_DIR", str(tmp_path / "cache" / "inner"))

    def marked(marked_arrays, tl, p0):
        print(TEXT, tl[0])
        if p0.sum() < 0:
            raise ValueError(TEXT)
        return {TEXT: marked_arrays[TEXT] * tl + p0}

    marked.__name__ = marked.__qualname__ = TEXT.replace("\0", "")
    compiled, x = rlx.jit(marked, device=device), np.full(2, 3.0)
    assert compiled({TEXT: x}, x, x + 1)[TEXT].tolist() == [13, 13]
    assert capsys.readouterr().out == f"{TEXT} 3.0\n"
    with pytest.raises(ValueError) as caught:
        compiled({TEXT: x}, x, -x)
    assert caught.value.args == (TEXT,)
    for kernel in compiled.explain({TEXT: x}, x, x + 1).kernels:
        assert MARK not in kernel.name + kernel.source
    assert not any(MARK in path.name for path in tmp_path.rglob("*"))
