"""Each test starts Pythons of its own, since the finder changes a whole process."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

import tileway
from tileway.integrations import fastvideo

pytestmark = pytest.mark.slow

RUN = (sys.executable, "-m", "tileway", "run")
IS_INSTALLED = find_spec("fastvideo_kernel") is not None
# Only finds the package: importing it would load torch.
WHERE = """
import importlib.util, sys
def where():
    spec = importlib.util.find_spec("fastvideo_kernel")
    return "nowhere" if spec is None else "tileway" if "integrations/fastvideo/kernel" in spec.origin else "other"
"""
NAMES = {
    "": "video_sparse_attn video_sparse_attn_bshd block_sparse_attn block_sparse_attn_from_indices "
    "block_sparse_attn_varlen build_vsa_metadata VSA_TILE_SIZE __version__",
    ".ops": "video_sparse_attn video_sparse_attn_bshd _combine_coarse_sparse",
    ".block_sparse_attn": "block_sparse_attn block_sparse_attn_from_indices block_sparse_attn_triton _map_to_index",
    ".block_sparse_attn_256": "block_sparse_attn_128 block_sparse_attn_256 block_sparse_attn_128_bshd "
    "block_sparse_attn_256_bshd",
    ".block_sparse_attn_varlen": "block_sparse_attn_varlen",
    ".block_sparse_attn_sm100a": "is_supported block_sparse_attn_sm100a block_sparse_attn_sm100a_from_mask",
    ".vsa_utils": "_canonicalize_device get_tile_partition_indices get_reverse_tile_partition_indices "
    "construct_variable_block_sizes get_non_pad_index build_vsa_metadata",
    ".triton_kernels.fused_compress_topk": "fused_block_mean fused_topk_mask",
    ".triton_kernels.index": "map_to_index",
    ".triton_kernels.fused_attention": "attention",
    ".triton_kernels.attn_qat_train": "attention _attention _sm100_long_sequence_route _select_sm100_backward_blocks "
    "_sm100_backward_launch_config",
}
OTHER_PACKAGE = {
    "fastvideo_kernel/__init__.py": "raise AssertionError('the hidden __init__ ran')",
    "fastvideo_kernel/ops.py": "from .block_sparse_attn import block_sparse_attn\n"
    "from .triton_kernels.st_attn_triton import TILE\n"
    "def sliding_tile_attention(): return TILE, block_sparse_attn",
    "fastvideo_kernel/block_sparse_attn.py": "block_sparse_attn = block_sparse_attn_sm90 = 'hopper'",
    "fastvideo_kernel/vmoba.py": "from fastvideo_kernel._C import ops\nmoba_attn_varlen = ops.NAME",
    "fastvideo_kernel/_C/ops.py": "NAME = 'extension'",
    "fastvideo_kernel/triton_kernels/st_attn_triton.py": "TILE = 384",
    "fastvideo_kernel/triton_kernels/index.py": "map_to_index = invert_indices = 'theirs'",
}


@pytest.fixture
def write(tmp_path):
    def write(folder, files):
        for name, text in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(text)
        return str(tmp_path / folder)

    return write


@pytest.fixture
def python(tmp_path):
    """Runs a script with `path` first on PYTHONPATH, and gives the words that it prints."""

    def run(script, *, under=(*RUN, "--fastvideo", "--"), options=(), path=()):
        (tmp_path / "script.py").write_text(WHERE + dedent(script))
        inherited = [str(Path(each).resolve()) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
        path = os.pathsep.join([*path, str(Path(tileway.__file__).parents[1]), *inherited])
        command, environment = [*under, sys.executable, *options, "script.py"], {**os.environ, "PYTHONPATH": path}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert "Error in sitecustomize" not in done.stderr
        return done.stdout.split()

    return run


def test_nothing_changes_unasked(python, write):
    script = "import os, tileway.integrations.fastvideo; print(where(), 'startup' in os.environ['PYTHONPATH'])"
    assert python(script, under=(*RUN, "--"), path=[write("real", OTHER_PACKAGE)]) == ["other", "False"]


def test_starting_imports_neither_torch_nor_tileway(python):
    assert python("print(where(), 'torch' in sys.modules, 'tileway' in sys.modules)") == ["tileway", "False", "False"]


@pytest.mark.parametrize("has_real", [False, True])
@pytest.mark.parametrize("by_install", [False, True])
def test_spawned_workers_have_it_whatever_is_first_on_their_path(python, write, by_install, has_real):
    script = f"""
        import multiprocessing
        sys.path[:0] = {[write("source", OTHER_PACKAGE)] * has_real}
        if __name__ == "__main__":
            if {by_install}:
                from tileway.integrations.fastvideo import install
                install(), install()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(where(), pool.apply(where), sum(hasattr(each, "is_stand_in") for each in sys.meta_path))
    """
    assert python(script, **({"under": ()} if by_install else {})) == ["tileway", "tileway", "1"]


def test_torchrun_workers_have_it(python, write):
    options = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    script = "sys.stdout.write(where() + ' ')"
    assert python(script, options=options, path=[write("real", OTHER_PACKAGE)]) == ["tileway"] * 2


def test_another_sitecustomize_still_runs_once(python, write):
    other = write("other", {"sitecustomize.py": "import sys\nsys.runs = getattr(sys, 'runs', 0) + 1\nNAME = 'other'"})
    script = "import sitecustomize; print(where(), sys.runs, sitecustomize.NAME)"
    assert python(script, under=(*RUN, "--fastvideo", "--") * 2, path=[other]) == ["tileway", "1", "other"]


def test_the_environment_gains_one_entry():
    for before, after in (({}, []), ({"PYTHONPATH": f"a:{fastvideo.STARTUP}:"}, ["a", ""])):
        fastvideo.pass_on(before)
        assert before["PYTHONPATH"].split(":") == [str(fastvideo.STARTUP), *after]


@pytest.mark.parametrize("imported", ["fastvideo_kernel", "fastvideo"])
def test_installing_too_late_says_what_to_do(monkeypatch, imported):
    monkeypatch.setitem(sys.modules, imported, sys)
    with pytest.raises(RuntimeError, match="before importing FastVideo"):
        fastvideo.install()


@pytest.mark.skipif(IS_INSTALLED, reason="the real package is installed")
def test_names_that_tileway_lacks_say_where_they_come_from(python):
    script = """
        import fastvideo_kernel
        assert importlib.util.find_spec("fastvideo_kernel.vmoba") is None and not hasattr(fastvideo_kernel, "typo")
        for line in (
            "from fastvideo_kernel import sliding_tile_attention",
            "fastvideo_kernel.Int8Linear",
            "import fastvideo_kernel.vmoba",
            "from fastvideo_kernel.block_sparse_attn import block_sparse_attn_sm90",
            "from fastvideo_kernel.triton_kernels.sla_triton import _attention",
        ):
            try:
                exec(line)
            except ImportError as error:
                print("pip install fastvideo-kernel" in str(error))
    """
    assert python(script) == ["True"] * 5


def test_every_name_is_ours_and_the_rest_are_borrowed(python, write):
    script = f"""
        import fastvideo_kernel, pytest
        sys.path.insert(0, {write("source", {"fastvideo_kernel/__init__.py": ""})!r})
        for suffix, names in {NAMES}.items():
            module = importlib.import_module("fastvideo_kernel" + suffix)
            assert "integrations/fastvideo/kernel" in importlib.util.find_spec(module.__name__).origin
            assert module.__spec__.name == module.__name__ and set(names.split()) <= set(vars(module))
        from fastvideo_kernel import moba_attn_varlen, sliding_tile_attention
        from fastvideo_kernel.triton_kernels.index import invert_indices, map_to_index
        assert callable(fastvideo_kernel.block_sparse_attn) and callable(map_to_index)
        assert sliding_tile_attention() == (384, fastvideo_kernel.block_sparse_attn)
        pytest.raises(ImportError, getattr, fastvideo_kernel, "int8_quant").match("the installed release lacks it")
        from fastvideo_kernel.block_sparse_attn import block_sparse_attn_sm90
        assert callable(fastvideo_kernel.block_sparse_attn)
        print(moba_attn_varlen, invert_indices, block_sparse_attn_sm90)
    """
    assert python(script, path=[write("real", OTHER_PACKAGE)]) == ["extension", "theirs", "hopper"]


@pytest.mark.gpu  # its modules ask for the driver on import
@pytest.mark.skipif(not IS_INSTALLED, reason="needs fastvideo-kernel")
def test_the_real_package_lends_the_rest(python):
    script = """
        from fastvideo_kernel import Int8Linear, moba_attn_varlen, sliding_tile_attention, video_sparse_attn
        from fastvideo_kernel.triton_kernels.sla_triton import _attention
        for each in (video_sparse_attn, sliding_tile_attention, moba_attn_varlen, Int8Linear, _attention):
            print("integrations/fastvideo" in sys.modules[each.__module__].__file__)
    """
    assert python(script) == ["True", *["False"] * 4]
