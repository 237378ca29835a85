"""Fixtures that the tests of every kernel share."""

import pytest

from treadle.kernels import native


@pytest.fixture(params=["native", "wide", "pytorch"])
def implementation(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """Runs a test with this processor's extension, with one of AVX-512's width, and with none."""
    if request.param == "native" and native.extension() is None:
        pytest.skip("the extension is not built")
    if request.param == "wide":
        wide = pytest.importorskip("treadle.kernels._wide")
        monkeypatch.setattr(native, "extension", lambda: wide)
    if request.param == "pytorch":
        monkeypatch.setattr(native, "extension", lambda: None)
    return str(request.param)
