"""What can be shown of the Ascend path without an NPU."""

import importlib.machinery
import os
import sys
import types

import pytest
import tiny_models
import torch

from treadle.engines import EngineOptions, ModelOptions, megatron, models
from treadle.engines.ranks import Ranks
from treadle.protocol import UserError


@pytest.mark.parametrize(("present", "posing"), [(True, False), (True, True), (False, False)])
def test_an_npu_is_chosen_when_torch_npu_finds_one(present, posing, monkeypatch):
    """Under MindSpeed it poses as a CUDA device too."""
    module = types.ModuleType("torch_npu")
    module.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)
    module.npu = types.SimpleNamespace(is_available=lambda: present, current_device=lambda: 3)
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: posing)
    monkeypatch.setattr(os, "environ", {"HCCL_HOST_SOCKET_PORT_RANGE": "60000-60050"})
    # torch knows the name only once the real package has registered it.
    monkeypatch.setattr(models.device, "torch", types.SimpleNamespace(cuda=torch.cuda, device=lambda *x: x))
    assert models.default_device() == (("npu", 3) if present else ("cpu",))
    assert os.environ["HCCL_HOST_SOCKET_PORT_RANGE"] == "60000-60050"
    assert os.environ.get("HCCL_NPU_SOCKET_PORT_RANGE") == ("auto" if present else None)


def test_grouped_products_have_a_form_for_any_device():
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::_grouped_mm", "CompositeExplicitAutograd")


@pytest.fixture
def open_on_npu(tmp_path, monkeypatch):
    """Opens the back end with libraries that note their import. Megatron's then ends the attempt."""
    note = "import sys\nsys.imported.append((__name__, sys.argv[1:]))\n"
    files = {
        "megatron_adaptor.py": note,
        "megatron/__init__.py": "",
        "megatron/core/__init__.py": note + "raise SystemExit",
        "megatron/core/model_parallel_config.py": "",
        "megatron/core/transformer/transformer_config.py": "class TransformerConfig:\n    fusion: bool",
        "megatron_core-0.18.2.dist-info/METADATA": "Name: megatron-core\nVersion: 0.18.2",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "imported", [], raising=False)
    monkeypatch.setattr(sys, "argv", ["worker.py", "--node-ip-address=127.0.0.1"])
    for name in ("megatron", "megatron.core", "megatron_adaptor"):
        monkeypatch.setitem(sys.modules, name, None)  # so that it is put back as it was
        del sys.modules[name]
    options = EngineOptions(backend="megatron", megatron={"fusion": True})
    npu = types.SimpleNamespace(type="npu")
    return lambda: megatron.open_backend(
        ModelOptions(path=tiny_models.folder()), options, npu, "logp", Ranks()
    )


def test_mindspeed_is_imported_before_megatron_and_sees_none_of_the_process_s_arguments(open_on_npu):
    with pytest.raises(SystemExit):
        open_on_npu()
    assert sys.imported == [("megatron_adaptor", []), ("megatron.core", ["--node-ip-address=127.0.0.1"])]


@pytest.mark.parametrize("text", [None, "raise RuntimeError('no such function to patch')"])
def test_without_a_mindspeed_that_fits_the_error_names_what_to_install(open_on_npu, tmp_path, text):
    if text:
        (tmp_path / "megatron_adaptor.py").write_text(text)
    else:
        sys.modules["megatron_adaptor"] = None
    with pytest.raises(UserError, match=r"MegatronAdaptor, from its branch for megatron-core 0\.18\.2"):
        open_on_npu()
    assert not sys.imported
    assert len(sys.argv) == 2
