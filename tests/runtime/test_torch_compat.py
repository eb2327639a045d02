"""tileway without any of torch's private names."""

import os
import re
import subprocess
import sys

import pytest

from support.files import ROOT, files

# The module is loaded while `_private` finds nothing, and then the tests of the common promises run on top of it.
WITHOUT_PRIVATE_NAMES = """
import importlib.util, operator, sys
from unittest.mock import patch
import pytest, torch

spec = importlib.util.spec_from_file_location("tileway.runtime.torch_compat", sys.argv[1])
module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
nothing = lambda path: lambda root: getattr(object(), "absent")
with patch.object(operator, "attrgetter", nothing):
    spec.loader.exec_module(module)
assert module.current_device is torch.cuda.current_device and module.is_dispatcher_watched()
x = torch.zeros(2)
assert module.version(x) != module.version(x.add_(1)) and module.may_be_view(x[:1])

import tileway.ops.plans
assert tileway.ops.plans.tensor_guard is module.tensor_guard
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.slow
def test_the_public_fallbacks_do_the_same():
    chosen = ["tests/ops/test_out.py", "tests/ops/test_surroundings.py", "tests/ops/test_autograd.py"]
    options = ["-q", "-p", "no:cacheprovider", "-k", "(vsa or decode_attention) and not triton"]
    command = [sys.executable, "-c", WITHOUT_PRIVATE_NAMES, ROOT / "src/tileway/runtime/torch_compat.py"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run([*command, *chosen, *options], cwd=ROOT, env=environment, capture_output=True, check=False)
    assert child.returncode == 0, child.stdout.decode() + child.stderr.decode()


def test_no_other_module_names_anything_private_of_torch():
    private = re.compile(r"\btorch\._(?!_)|from torch(\.\w+)*\._|from torch import _|\._(version|base|current_level)\b")
    sources = [*files(ROOT, "src/tileway/**/*.py"), *files(ROOT, "cli/*.py"), *files(ROOT, "kernels_triton/**/*.py")]
    assert sorted(source.name for source in sources if private.search(source.read_text())) == [
        "torch_compat.py",
        "tracing.py",
    ]
