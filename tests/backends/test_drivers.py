"""Starting the drivers leaves the program as it was, and is not tried where it cannot help."""

import os
from types import SimpleNamespace

import pytest
from support import require_device, run_python
from support.mock_platforms import install, platform, processor

import caldgemm
from caldgemm.backends.opencl import drivers
from caldgemm.system import permissions


def test_signal_handlers_survive_the_drivers():
    require_device("cpu:0")
    child = run_python("""
        import ctypes, signal
        from support import checked_run, opencl_engine

        def handlers():
            actions = {number: (ctypes.c_void_p * 32)() for number in signal.valid_signals()}
            for number, action in actions.items():
                ctypes.CDLL(None).sigaction(number, None, action)
            return {number: action[0] for number, action in actions.items()}

        signal.signal(signal.SIGUSR1, lambda *_: print("warned"))
        before = handlers()
        checked_run(opencl_engine(), 9, 9, 9)
        assert handlers() == before
        signal.raise_signal(signal.SIGUSR1)
    """)
    assert child.stdout == "warned\n"


def test_without_a_gpu_a_cpu_runtime_loads_only_when_it_is_asked_for(tmp_path):
    require_device("cpu:0")
    code = f"""
        from pathlib import Path
        from support import *
        from caldgemm.backends.opencl import drivers

        drivers.DEVICE_FILES = Path({str(tmp_path)!r})
        checked_run(Engine(), 800, 800, 800)
        assert "libpocl" not in Path("/proc/self/maps").read_text() and "scipy" not in sys.modules
        assert checked_run(Engine(Config(use_blas=False)), 9, 9, 9).workers[0].kind == "opencl"
    """
    run_python(code, env={"CALDGEMM_DRIVERS": "pocl"})


@pytest.mark.parametrize(
    ("libraries", "device_file", "expected"),
    [
        (["libpocl.so.2", "/opt/intel/libintelocl.so"], "null", True),
        (["libpocl.so.2", "libnvidia-opencl.so.1"], "null", False),
        (["libpocl.so.2"], "nvidia0", False),
        ([], "null", False),
    ],
)
def test_the_drivers_start_if_there_may_be_a_gpu(
    monkeypatch, tmp_path, libraries, device_file, expected
):
    (tmp_path / device_file).touch()
    monkeypatch.setattr(drivers, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(drivers, "installed_drivers", lambda: dict(enumerate(libraries)))
    assert drivers.has_only_cpu_runtimes() == expected


@pytest.mark.parametrize("spare_mib", [60, 300])
def test_blas_multiplies_under_a_tight_limit_on_address_space(spare_mib):
    child = run_python(
        f"""
        import mmap, resource, numpy as np, caldgemm
        a = np.ones((800, 800))
        a @ a.copy()
        used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + ({spare_mib} << 20),) * 2)
        assert (caldgemm.matmul(a, a) == 800).all()
        assert (caldgemm.dgemm(2.0, a, a, 3.0, a) == 1603).all()
        try:
            caldgemm.Engine(caldgemm.Config(devices="all"))
        except caldgemm.DeviceError as error:
            print(error)
    """,
        env={"CALDGEMM_BACKEND": "auto"},
    )
    assert "`ulimit -v` leaves" in child.stdout


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """PoCL's cache folder. The drivers have not started, and nothing is wrong with it yet."""
    (folder := tmp_path / "scratch" / "pocl").mkdir(parents=True)
    monkeypatch.setenv("POCL_CACHE_DIR", str(folder))
    monkeypatch.setattr(drivers, "pocl_defect", None)
    assert drivers._usable_pocl_cache() == {}
    return folder


@pytest.mark.parametrize(
    ("part", "mode", "moves"),
    [(".", 0o777, True), (".", 0o1777, True), ("..", 0o777, True), ("..", 0o1777, False)],
)
def test_pocl_gets_no_cache_that_others_can_write(cache, part, mode, moves):
    (cache / part).chmod(mode)
    assert ("POCL_CACHE_DIR" in drivers._usable_pocl_cache()) == moves
    assert drivers.pocl_defect is None


@pytest.mark.parametrize("members", [[], ["a colleague"]])
def test_a_groups_cache_is_used_only_if_the_user_is_alone_in_it(monkeypatch, cache, members):
    cache.chmod(0o770)
    group = SimpleNamespace(gr_name="ada", gr_mem=members)
    monkeypatch.setattr(permissions.grp, "getgrgid", lambda number: group)
    monkeypatch.setattr(permissions.pwd, "getpwuid", lambda number: SimpleNamespace(pw_name="ada"))
    assert bool(drivers._usable_pocl_cache()) == bool(members)


def test_pocl_leaves_a_shared_cache_untouched(request):
    require_device("cpu:0")  # first, so that this process does not use that folder
    cache = request.getfixturevalue("cache")
    cache.chmod(0o777)
    run_python("from support import *; checked_run(opencl_engine(), 9, 9, 9)")
    assert list(cache.iterdir()) == []


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_cache_on_a_noexec_mount_moves_or_else_pocl_is_skipped(monkeypatch, cache, everywhere):
    def mount_of(folder):
        return SimpleNamespace(f_flag=os.ST_NOEXEC if everywhere or folder == cache else 0)

    monkeypatch.setattr(os, "statvfs", mount_of)
    assert drivers._usable_pocl_cache()["POCL_CACHE_DIR"] != str(cache)
    if everywhere:
        install(monkeypatch, platform("Portable Computing Language", processor()))
        assert f"{cache} is on a noexec mount" in caldgemm.devices()[0].skipped
    else:
        assert drivers.pocl_defect is None


@pytest.mark.parametrize("given", [None, "mine"])
def test_pocl_and_threadpoolctl_leave_no_settings_in_the_environment(given):
    require_device("cpu")
    run_python(f"""
        import ctypes, os
        names = "HWLOC_PLUGINS_PATH", "KMP_DUPLICATE_LIB_OK"
        for name in names:
            os.environ[name] = {given!r} or ""
            if not {given!r}:
                del os.environ[name]

        import caldgemm
        for settings in dict(devices="cpu:0", use_blas=False), dict(blas_threads=1):
            with caldgemm.Engine(caldgemm.Config(**settings)) as engine:
                engine.dgemm(1.0, [[1.0]], [[1.0]])
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        for name in names:
            assert os.environ.get(name) == {given!r}, name
            assert getenv(name.encode()) == {given and given.encode()!r}, name
    """)
