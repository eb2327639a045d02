"""The compiler that `make setup` installs. A machine that is given prebuilt cubins may lack it."""

import pytest

from support.files import ROOT

COMPILER = ROOT / ".cache/compiler"

needs_compiler = pytest.mark.skipif(not COMPILER.is_dir(), reason="needs the compiler, which `make setup` installs")
