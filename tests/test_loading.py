"""How the operators arrive in a new process."""

import os
import subprocess
import sys

import pytest
import torch

import tileway

pytestmark = pytest.mark.slow

FIRST_CALL = """
x = torch.randn(1, 64, 1, 8, requires_grad=True)
tileway.vsa(x, x, x, grid=(4, 4, 4), sparsity=0.5, gate=x).sum().backward()
assert x.grad.isfinite().all()
"""

INTERRUPTED = """
import sys, torch

def interrupt(real, at):
    count = iter(range(at, -100, -1))
    def wrapper(*args, **kwargs):
        if next(count) == 0:
            raise KeyboardInterrupt
        return real(*args, **kwargs)
    return wrapper

# Each attempt gets a little further, and stops with an operator half registered.
attempts, real = 0, torch.library.register_fake
while True:
    torch.library.register_fake = interrupt(real, 1 + attempts // 2)
    try:
        import tileway
        tileway.vsa
        break
    except KeyboardInterrupt:
        attempts += 1
assert attempts > 5
"""

THREADS = """
import importlib, sys, threading, torch, tileway
sys.setswitchinterval(1e-6)
uses = [
    lambda: tileway.vsa, lambda: tileway.vdn.linear_branch, lambda: tileway.qat_attention,
    lambda: tileway.decode_attention, lambda: tileway.distributed.ulysses,
    lambda: importlib.import_module("tileway.integrations.sglang"),
]
barrier, found = threading.Barrier(len(uses)), []
threads = [threading.Thread(target=lambda use=use: (barrier.wait(), found.append(use()))) for use in uses]
for thread in threads: thread.start()
for thread in threads: thread.join()
assert len(found) == len(uses)
"""


def python(code):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr


class Layer(torch.nn.Module):
    def forward(self, x):
        return tileway.vsa(x, x, x, grid=(4, 4, 8), sparsity=0.5, gate=x)


@pytest.mark.parametrize("imports", ["import torch, tileway", "import tileway, torch"])
def test_a_saved_program_loads_with_no_call_before_it(imports, tmp_path):
    x = torch.randn(1, 128, 1, 8)
    torch.export.save(torch.export.export(Layer(), (x,)), tmp_path / "layer.pt2")
    torch.save((x, Layer()(x)), tmp_path / "call.pt")
    python(
        f"{imports}\nx, out = torch.load({str(tmp_path / 'call.pt')!r})\n"
        f"torch.testing.assert_close(torch.export.load({str(tmp_path / 'layer.pt2')!r}).module()(x), out)"
    )


def test_looking_for_torch_does_not_import_it_and_its_loader_stays_its_own():
    python(
        "import importlib.util, sys, tileway\nassert importlib.util.find_spec('torch').origin\n"
        "assert 'torch' not in sys.modules\nimport torch\n"
        f"assert type(torch.__spec__.loader).__name__ == 'SourceFileLoader'\n{FIRST_CALL}"
    )


@pytest.mark.parametrize(
    "module", ["runtime.torch_compat", "kernels_triton.common.launch", "ops.vsa.api", "integrations.sglang"]
)
def test_any_module_may_be_the_first_to_import_torch(module):
    python(f"import tileway.{module}, torch\n{FIRST_CALL}")


def test_an_interrupted_first_use_can_be_repeated():
    python(INTERRUPTED + FIRST_CALL)


def test_six_threads_use_different_families_first():
    python(THREADS)


def test_one_thread_imports_torch_while_another_first_uses_tileway():
    python(
        "import concurrent.futures, importlib, sys, time, tileway\n"
        "torch = concurrent.futures.ThreadPoolExecutor().submit(importlib.import_module, 'torch')\n"
        "while 'torch' not in sys.modules: time.sleep(0.001)\n"
        f"tileway.vsa\ntorch = torch.result()\n{FIRST_CALL}"
    )
