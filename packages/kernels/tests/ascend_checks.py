"""The head's Triton source under triton-ascend. `//packages/kernels:ascend_test` runs this file.

ASCEND_PYTHON is an interpreter that has triton-ascend. Its packages go first on the path; torch stays ours.
"""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

FIND_PACKAGES = [os.environ["ASCEND_PYTHON"], "-I", "-c", "import site; print(site.getsitepackages()[0])"]
PACKAGES = Path(subprocess.check_output(FIND_PACKAGES, text=True).strip())
TARGET = "Ascend910B2"

sys.path.insert(0, str(PACKAGES))
pytestmark = pytest.mark.skipif(sys.version_info >= (3, 12), reason="triton-ascend 3.2 needs Python 3.11")


def lower(kernel, types, constants, folder: Path) -> str:
    """Writes HIVM IR into `folder`, with the options of a real launch, and gives the compiler's messages."""
    from triton._C.libtriton import ir
    from triton.backends.ascend import compiler
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    backend = compiler.AscendBackend(GPUTarget("npu", TARGET, 0))
    options = backend.parse_options({})
    metadata = dataclasses.asdict(options)
    context = ir.context()
    ir.load_dialects(context)
    source = ASTSource(kernel, types, constants)
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    module = compiler.make_ttir(module, metadata, options)
    linalg = compiler.ttir_to_linalg(module, metadata, options, named_ops=True)
    folder.mkdir(exist_ok=True)
    (folder / "kernel.mlir").write_text(compiler._parse_linalg_metadata(linalg, metadata)[0])
    stages = [
        "auto-multi-buffer",
        "auto-bind-sub-block",
        "hfusion-compile",
        "hivm-compile",
        "triton-kernel-compile",
    ]
    command = [
        PACKAGES / "ascendnpuir/bin/bishengir-compile",
        "kernel.mlir",
        f"--target={TARGET}",
        "-o",
        "kernel",
    ]
    command += ["--save-temps=.", *(f"--enable-{stage}=true" for stage in stages)]
    # The last stage, from HIVM IR to a device binary, needs the CANN toolkit, so the status says nothing.
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stderr


def test_every_variant_lowers_to_ascend_ir(tmp_path):
    from head_signatures import variants

    for index, variant in enumerate(variants("npu")):
        messages = lower(*variant, tmp_path / str(index))
        lowered = tmp_path / str(index) / "module.hivm.opt.mlir"
        assert lowered.exists(), messages
        assert "overflow" not in messages
        assert "call @vexp" in lowered.read_text()


def test_the_compiler_notices_a_block_too_large_for_the_chip(tmp_path):
    from head_signatures import variants

    kernel, types, constants = next(variants("npu"))
    assert "overflow" in lower(kernel, types, constants | {"BLOCK": 1 << 16}, tmp_path)


def test_the_interpreter_matches_float64():
    tests = Path(__file__).with_name("test_head_triton.py")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-pno:cacheprovider",
        tests,
        "-k",
        "not spills",
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
    assert " passed" in result.stdout
