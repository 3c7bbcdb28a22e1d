"""What calibration measures, by a clock that the tests advance, and how long it is kept."""

import os
import time
from dataclasses import astuple
from functools import partial
from types import SimpleNamespace

import pytest
from support.faults import wrap_command

from caldgemm.backends.selection import select
from caldgemm.engine import calibration
from caldgemm.families.defaults import Builtin
from caldgemm.on_device import trial
from caldgemm.planning.facts import HostRates

COPY_PER_THREAD, ADD_COST = 5e9, 1.5


class SpinningHost:
    """Its copies run at half speed while BLAS's threads spin after a product."""

    def __init__(self, spin_seconds):
        self.now, self._idle_at, self._spin_seconds = 0.0, 0.0, spin_seconds

    def multiply(self, *_):
        self.now += 0.02
        self._idle_at = self.now + self._spin_seconds

    def copiers(self, threads):
        def merge(target, source, beta):
            slowdown = (2 if self.now < self._idle_at else 1) * (ADD_COST if beta else 1)
            self.now += slowdown * source.nbytes / (threads * COPY_PER_THREAD)

        return SimpleNamespace(merge=merge, close=lambda: None)


@pytest.mark.parametrize("spin_seconds", [0.0, 0.03, 0.13, 0.2])
def test_the_copy_rates_are_those_of_a_host_whose_blas_is_idle(monkeypatch, spin_seconds):
    host = SpinningHost(spin_seconds)
    monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=lambda: host.now))
    monkeypatch.setattr(calibration, "RUNTIME", SimpleNamespace(without_fork=host.multiply))
    monkeypatch.setattr(calibration, "Copiers", host.copiers)
    rates = calibration.measure_host(threads=16, blas_threads=16)
    found = rates.copy_per_thread, rates.copy_total, rates.add_cost
    assert found == pytest.approx((COPY_PER_THREAD, 16 * COPY_PER_THREAD, ADD_COST))


def test_a_devices_rates_are_its_real_work_over_the_clocks_time(monkeypatch, device):
    """The kernels and copies really run, and each advances the clock by its size."""
    clock, flops, up, down = SimpleNamespace(now=0.0), 1e9, 2e9, 4e9

    def taking(seconds_of):
        def wrap(command):
            def timed(link, *arguments):
                clock.now += seconds_of(*arguments)
                return command(link, *arguments)

            return timed

        return wrap

    def arithmetic(kernel, lane, product, wait_for):
        return 2 * min(product.rows, product.depth) ** 3 / flops  # without the padding

    wrap_command(monkeypatch, "multiply", taking(arithmetic))
    wrap_command(monkeypatch, "upload", taking(lambda source, *_: source.nbytes / up))
    wrap_command(monkeypatch, "download", taking(lambda target, *_: target.nbytes / down))
    for module in (calibration, trial):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    (found,) = select(device)
    setup = *trial.open_alone(found, Builtin()), found.pinned_doubles, 256 << 20
    duplex = 2 / (1 / up + 1 / down)
    assert astuple(calibration.measure_device(*setup)) == pytest.approx((flops, up, down, duplex))


def test_rates_are_measured_once_and_again_after_a_week(monkeypatch, tmp_path):
    monkeypatch.setenv("CALDGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "_known", {})
    record, measure = calibration.host_record(1, 1), partial(calibration.measure_host, 1, 1)
    first = calibration.remembered(record, HostRates, measure)
    calibration._known.clear()
    assert calibration.remembered(record, HostRates, measure) == first
    calibration._known.clear()
    os.utime(record.path, (0, time.time() - 8 * 24 * 3600))
    assert calibration.remembered(record, HostRates, measure) != first
