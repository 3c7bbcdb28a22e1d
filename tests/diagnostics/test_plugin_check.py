"""`caldgemm plugin check`, and the cases behind it."""

from dataclasses import replace

import pytest
from support import require_device
from support.plugins import FIXTURE_SOURCE, c_example, c_plugin

from caldgemm.backends.selection import select
from caldgemm.cli import main
from caldgemm.diagnostics.conformance import Conformance, NonconformanceError
from caldgemm.families.defaults import Builtin
from caldgemm.plugins.loading import load_plugin
from thirdparty_plugins.python_example import SOURCE
from thirdparty_plugins.python_example import plugin as example


@pytest.fixture
def check(capsys):
    def run(plugin, *options, device="cpu:0"):
        options = "--devices", require_device(device), "--size", "128", *options
        return main(["plugin", "check", str(plugin), *options]), capsys.readouterr().out

    return run


def test_a_right_plugin_passes_and_is_timed(check, device, tmp_path):
    status, output = check(c_example(tmp_path), "-Ot", device=device)
    assert (status, output.splitlines()[-1]) == (0, "PASSED")
    assert output.count("GFLOP/s") == 2


@pytest.mark.parametrize(
    ("choices", "verdict"),
    [
        ({"source": FIXTURE_SOURCE.replace("*at = ALPHA", "sum = ALPHA")}, "edge shapes: m=1 n=1"),
        ({"source": FIXTURE_SOURCE.replace("double sum", "float sum")}, "FP64 precision"),
        ({"crashes": 1}, "build: the process crashed with signal 11"),
        ({"lacks_mod_height": 1}, "build: the plugin"),
    ],
    ids=["nothing", "float32", "crash", "symbol"],
)
def test_a_wrong_plugin_fails(check, tmp_path, choices, verdict):
    status, output = check(c_plugin(tmp_path, **choices))
    assert status == 1
    assert f"FAILED in {verdict}" in output


def test_a_plugin_that_hangs_fails(check, tmp_path):
    status, output = check(c_plugin(tmp_path, hangs=1), "--timeout", "1")
    assert status == 1
    assert "timed out after 1 s" in output


def test_a_plugin_cannot_pass_by_exiting(check, tmp_path):
    (module := tmp_path / "leaver.py").write_text(
        "import os; print('PASSED', flush=True); os._exit(0)"
    )
    status, output = check(module)
    assert (status, output) == (
        1,
        "FAILED in load: the process exited with status 0 before it had finished\n",
    )


@pytest.mark.parametrize("options", [["--size", "0"], ["--timeout", "nan"], ["--timeout", "x"]])
def test_bad_options(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plugin", "check", "any.so", *options])
    assert "must be a positive" in capsys.readouterr().err


def failure(plugin, *steps, device="cpu:0", **members):
    """What these steps, or all, find in the plugin's kernel once these members are wrapped."""
    devices = select(require_device(device, "opencl"), backend="opencl")
    target = devices[0].target(devices)
    kernel = plugin.build(target)
    for name, wrap in members.items():
        setattr(kernel, name, wrap(getattr(kernel, name)))
    known = Conformance(target, kernel).steps()
    try:
        for step in steps or known:
            known[step]()
    except NonconformanceError as error:
        return str(error)
    return None


def test_the_built_in_kernel_conforms(device):
    assert failure(Builtin(), device=device) is None


def test_image_operands_conform(device, tmp_path):
    plugin = load_plugin(c_plugin(tmp_path, images=1, min_k=3))
    assert failure(plugin, "NaN and Inf", device=device) is None


@pytest.mark.parametrize(
    ("statement", "step", "cause"),
    [
        ("c[rows * columns] = 0;", "edge shapes", "outside its tile of 128 elements"),
        ("c[-1] = 0;", "edge shapes", "first at element -1"),
        ("((__global double*)b)[depth * columns - 1] = 1;", "edge shapes", "wrote to a panel"),
        ("if (isnan(sum)) sum = 0;", "NaN and Inf", "spread wrongly"),
        ("alpha = (float)alpha;", "FP64 precision", "is 1.0, not 1.0000000000009"),
        ("if (alpha == -1 && depth == 1024) sum = 0;", "alpha and beta", "k=1024 alpha=-1"),
    ],
)
def test_faults_in_a_kernel(statement, step, cause):
    source = SOURCE.replace(
        "  c[row * columns + column] =", f"{statement} c[row * columns + column] ="
    )
    assert cause in failure(replace(example, source=source), step)


def test_junk_that_reaches_the_result_at_beta_zero():
    def uncleared(multiply):
        return lambda queue, product, wait_for: multiply(
            queue, replace(product, beta=product.beta or 1e-300), wait_for
        )

    assert "beta=0.0" in failure(example, "alpha and beta", multiply=uncleared)


def test_padding_that_is_not_zeroed():
    def unpadded(pack):
        return lambda queue, side, raw, panel, wait_for: pack(
            queue, side, raw, replace(panel, depth=raw.depth) if side == "b" else panel, wait_for
        )

    assert "is nan" in failure(replace(example, depth_multiple=4), pack=unpadded)


@pytest.mark.parametrize("operation", ["pack", "multiply"])
def test_events_that_are_ignored(operation):
    def impatient(enqueue):
        return lambda *arguments: enqueue(*arguments[:-1], ())

    assert f"{operation} ended before" in failure(example, "event order", **{operation: impatient})


@pytest.mark.parametrize(
    ("largest", "term"),
    [
        ("fmax(top, fabs(X))", "ldexp(rint(ldexp(X, 62 - ilogb(top))), ilogb(top) - 62) * Y"),
        ("fmax(top, fabs(Y))", "ldexp(rint(ldexp(Y, 62 - ilogb(top))), ilogb(top) - 62) * X"),
        ("fmax(top, fabs(X))", "(fabs(X) < 0x1p-149 * top ? 0 : X) * Y"),
    ],
    ids=["rows in fixed point", "columns in fixed point", "float32's exponents"],
)
def test_a_kernel_that_drops_small_elements(largest, term):
    statements = f"""
        #define X a[row * depth + p]
        #define Y b[p * columns + column]
        double top = 1e-280;
        sum = 0;
        for (int p = 0; p < depth; p++) top = {largest};
        for (int p = 0; p < depth; p++) sum += {term};
    """
    store = "  c[row * columns + column] ="
    plugin = replace(example, source=SOURCE.replace(store, statements + store))
    assert failure(plugin, "FP64 precision") is None
    assert "elements are wrong" in failure(plugin, "graded data")
