"""A measured record is stored once, and one that cannot be read is reported and left alone."""

import json

import pytest
from support import require_device

from caldgemm.backends.opencl import probe
from caldgemm.backends.selection import select
from caldgemm.engine import calibration
from caldgemm.families import defaults, timing


@pytest.fixture(params=["calibration", "kernels", "probes"])
def measured(request, monkeypatch, tmp_path):
    """A function that asks for one kind of record as a new process would, and its measurements."""
    (device,) = select(require_device("pocl:cpu:0"))
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path))
    measurements, rates = [], calibration.NOMINAL_HOST_RATES

    def returning(value):
        return lambda *_, **__: measurements.append(value) or value

    def calibrate():
        monkeypatch.setattr(calibration, "_known", {})
        record = calibration.host_record(1, 1)
        assert calibration.remembered(record, type(rates), returning(rates)) == rates

    def time_kernels():
        monkeypatch.setattr(timing, "seconds_of", returning(1.0))
        variant = defaults.default_variants(device)[0]
        assert timing.fastest([variant], device.target()) == variant

    def try_pocl():
        monkeypatch.setattr(probe.Child, "call", returning(None))
        assert probe.defect.__wrapped__("PoCL", "1.0") is None

    ask = {"calibration": calibrate, "kernels": time_kernels, "probes": try_pocl}[request.param]
    ask()
    (path,) = tmp_path.glob(f"{request.param}/*.json")
    return ask, measurements, path


def test_a_stored_record_is_not_measured_again(measured):
    ask, measurements, _ = measured
    ask()
    assert len(measurements) == 1


@pytest.mark.parametrize(
    ("content", "complaint"),
    [("{", "is damaged"), ('{"version": 1}', "is damaged"), ('{"version": 9}', "version 9")],
)
def test_an_unreadable_record_is_reported_and_left(measured, content, complaint, caplog):
    ask, measurements, path = measured
    path.write_text(content)
    ask()
    assert (len(measurements), path.read_text()) == (2, content)
    assert str(path) in caplog.text and complaint in caplog.text


@pytest.mark.parametrize("measured", ["probes"], indirect=True)
def test_pocl_is_tried_again_on_another_processor(measured, monkeypatch):
    ask, measurements, path = measured
    assert probe.processor_model() in json.loads(path.read_text())["key"]
    monkeypatch.setattr(probe, "processor_model", lambda: "another")
    ask()
    assert len(measurements) == 2
