"""dgemm_bench's dumps and .npy files."""

import os
import pickle
import signal
import struct
from pathlib import Path

import numpy as np
import pytest
from support import operands, run_python
from support.bench import bench, on_pocl, refusal
from support.disks import room_for

from caldgemm import Engine

A, B, C = operands(30, 20, 7)
FILES = "--a a.npy --b b.npy"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, matrix in zip("abc", (A, B, C), strict=True):
        np.save(f"{name}.npy", matrix)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def dump(alpha=2.0, m=30, k=7, n=20, lda=1600):
    header = struct.pack("=3Q2d6i", 1, 2, 3, alpha, 5.0, m, k, n, lda, 20, 24)
    return header + A.tobytes() + B.tobytes()


def test_a_dump_is_multiplied_into_zeros():
    Path("old.out").write_bytes(dump())
    assert "LDA=0x640 LDB=0x14 LDC=0x18" in on_pocl("-x old.out -e --out out.npy").out
    np.testing.assert_array_equal(np.load("out.npy"), 2 * A @ B)


def test_a_dump_takes_the_first_free_name_and_runs_again():
    Path("dump0.out").write_text("mine")
    bench("-c -m 5 -n 6 -w 7 -1 -2 '-#' -u --out first.npy")
    assert Path("dump0.out").read_text() == "mine"
    written = Path("dump1.out").read_bytes()
    assert struct.unpack("=24x2d3i", written[:52]) == (-1, 0, 5, 7, 6)
    a, b = np.split(np.frombuffer(written[64:]), [35])
    np.testing.assert_allclose(np.load("first.npy"), -a.reshape(5, 7) @ b.reshape(7, 6))
    bench("-c -x dump1.out --out second.npy")
    np.testing.assert_allclose(np.load("second.npy"), np.load("first.npy"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "too short"),
        (dump()[:63], "too short"),
        (dump()[:-8], f"has {len(dump()) - 8} bytes"),
        (dump() + b"\0", f"has {len(dump()) + 1} bytes"),
        (dump(m=2**31 - 1), "m=2147483647"),
        (dump(m=-30), "not a consistent dump"),
        (dump(lda=6), "lda=6"),
        (dump(alpha=np.inf), "alpha=inf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_dump_is_refused(content, cause):
    Path("bad.out").write_bytes(content)
    message = refusal("-x bad.out")
    assert "bad.out" in message and cause in message


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", -A @ B),
        ("-3 -m 30", A @ B),
        ("--c c.npy -R 2 -r 2", C - A @ B),
        ("--c c.npy --alpha 2 --beta -3 -_", 2 * A @ B - 3 * C),
    ],
)
def test_npy_files_give_the_product(device, flags, expected):
    before = files()
    bench(f"--devices {device} {FILES} {flags} -h 16 -e -7 --out out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), expected)
    assert files() == before | {"out.npy": Path("out.npy").read_bytes()}


@pytest.mark.parametrize(
    "store", [np.asfortranarray, lambda x: x.astype(">f8"), np.float32, np.int16]
)
def test_any_real_matrix_is_read(store):
    for name, matrix in zip("abc", (A.T, B.T, C), strict=True):
        np.save(f"{name}.npy", store(matrix))
    on_pocl(f"{FILES} --c c.npy -1 -2 -3 -e -7 --out out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), A @ B + C)


def test_an_empty_inner_dimension_scales_c():
    np.save("a.npy", A[:, :0])
    np.save("b.npy", B[:0])
    bench(f"-c {FILES} --c c.npy --beta 2 --out out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), 2 * C)


def test_the_inputs_are_mapped_not_read(monkeypatch):
    mapped, dgemm = [], Engine.dgemm

    def record(engine, alpha, a, b, beta, c, **options):
        mapped.append([is_mapped(matrix) for matrix in (a, b, c)])
        dgemm(engine, alpha, a, b, beta, c, **options)

    def is_mapped(matrix):
        return matrix is not None and (isinstance(matrix, np.memmap) or is_mapped(matrix.base))

    monkeypatch.setattr(Engine, "dgemm", record)
    bench(f"-c {FILES} -8 --out out.npy")
    assert mapped == [[True, True, True]]


def test_the_output_may_replace_an_input_through_a_link():
    Path("link.npy").symlink_to("c.npy")
    Path("c.npy").chmod(0o600)
    bench(f"-c {FILES} --c c.npy -e --out link.npy")
    np.testing.assert_array_equal(np.load("c.npy"), C - A @ B)
    assert Path("link.npy").is_symlink() and Path("c.npy").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("fault", "status"), [(None, 1), (KeyboardInterrupt, 130)])
def test_a_failed_run_leaves_the_old_output(monkeypatch, fault, status):
    dgemm = Engine.dgemm

    def faulty(engine, *arguments, **options):
        dgemm(engine, *arguments, **options)[3, 4] += 1
        if fault:
            raise fault

    monkeypatch.setattr(Engine, "dgemm", faulty)
    before = files()
    bench(f"-c {FILES} -7 --out c.npy", status)
    assert files() == before


class LeavesAMark:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def cut(length):
    return lambda path: path.write_bytes(path.read_bytes()[:length])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: np.save(path, np.array([[LeavesAMark()]])), "Python objects"),
        (lambda path: path.write_bytes(pickle.dumps(LeavesAMark())), "not a .npy file"),
        (lambda path: path.write_text("1,2\n3,4\n"), "not a .npy file"),
        (cut(0), "not a .npy file"),
        (cut(7), "cannot be read"),
        (cut(40), "cannot be read"),
        (cut(-1), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"}", b"(", 1)), "cannot be read"),
        (lambda path: np.save(path, A + 0j), "complex128"),
        (lambda path: np.save(path, A[0]), "shape (7,)"),
        (lambda path: np.save(path, A.T), "inner sizes differ"),
        (Path.unlink, "no such file"),
    ],
)
def test_a_bad_npy_file_is_refused(spoil, cause):
    spoil(Path("a.npy"))
    message = refusal(f"{FILES} --out out.npy")
    assert "a.npy" in message and cause in message
    assert {path.name for path in Path().iterdir()} <= {"a.npy", "b.npy", "c.npy"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--c b.npy", "b.npy is (7, 20), but the product is (30, 20)"),
        ("-w 8", "the files have 7"),
        ("--out missing/out.npy", "no folder"),
        ("--out .", "not a regular file"),
        ("--trace missing/trace.json", "no folder"),
        ("--trace a.npy", "--a names it too"),
        ("-L", "cannot be combined"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(flags, cause):
    assert cause in refusal(f"{FILES} {flags}")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_killed_run_leaves_no_draft(name):
    before = files()
    code = f"""
        import os, signal
        from caldgemm import Engine, cli
        os.chdir({str(Path.cwd())!r})
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        Engine.dgemm = lambda *arguments, **options: signal.raise_signal(signal.{name})
        cli.bench_main("-c {FILES} --out c.npy".split())
    """
    assert run_python(code, check=False).returncode == -signal.Signals[name]
    assert files() == before


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--out out.npy", "out.npy"),
        ("-u", "dump0.out"),
        ("--trace trace.json", "trace.json"),
        ("--sweep tile=8 --csv sweep.csv", "sweep.csv"),
    ],
)
def test_a_file_that_does_not_fit_is_named(flags, name):
    with room_for(100):
        run = bench(f"-c -m 8 -n 8 -w 8 {flags}", status=1)
    assert name in run.err.splitlines()[-1]


@pytest.mark.parametrize("scale", [1e160, 1e-170])
def test_a_right_result_is_written_at_any_scale(scale):
    np.save("a.npy", A * scale)
    bench(f"-c {FILES} -3 -7 -e --out out.npy")
    np.testing.assert_allclose(np.load("out.npy") / scale, A @ B, atol=1e-9)
