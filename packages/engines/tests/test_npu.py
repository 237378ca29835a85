"""What can be shown of the Ascend path without an NPU."""

import importlib.machinery
import os
import sys
import types

import pytest
import torch

from treadle.engines import models


@pytest.mark.parametrize("present", [True, False])
def test_an_npu_is_chosen_when_torch_npu_finds_one(present, monkeypatch):
    module = types.ModuleType("torch_npu")
    module.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)
    module.npu = types.SimpleNamespace(is_available=lambda: present, current_device=lambda: 3)
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(os, "environ", {"HCCL_HOST_SOCKET_PORT_RANGE": "60000-60050"})
    # torch knows the name only once the real package has registered it.
    monkeypatch.setattr(models.device, "torch", types.SimpleNamespace(cuda=torch.cuda, device=lambda *x: x))
    assert models.default_device() == (("npu", 3) if present else ("cpu",))
    assert os.environ["HCCL_HOST_SOCKET_PORT_RANGE"] == "60000-60050"
    assert os.environ.get("HCCL_NPU_SOCKET_PORT_RANGE") == ("auto" if present else None)


def test_grouped_products_have_a_form_for_any_device():
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::_grouped_mm", "CompositeExplicitAutograd")
