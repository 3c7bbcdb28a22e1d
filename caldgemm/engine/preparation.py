"""Getting devices ready for one call, and setting aside those that fail it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from caldgemm.cpu import copiers
from caldgemm.engine.adaptive_planner import Strategy
from caldgemm.engine.call_log import Tally
from caldgemm.engine.device_set import Fleet
from caldgemm.errors import ConfigError, DeviceError, OutOfDeviceMemoryError
from caldgemm.execution.watch import current_watch
from caldgemm.planning.facts import DeviceFacts, Shape
from caldgemm.planning.plan import Plan

if TYPE_CHECKING:
    from caldgemm.execution.device_state import Equipment, Station

# The stations that a plan uses, in the order of its workers, and what each has made ready.
Outfit = dict["Station", "Equipment"]


class Muster:
    def __init__(self, fleet: Fleet, strategy: Strategy, tally: Tally, may_use_blas: bool) -> None:
        self._fleet, self._strategy, self._tally = fleet, strategy, tally
        self._may_use_blas = may_use_blas

    def build(self, measured: bool = False) -> list[DeviceFacts]:
        """Build the kernels of the devices that work."""
        while True:
            stations, devices = self._healthy(), []
            for station in stations:
                with self.surviving(station, self._fleet.budget_bytes(station)):
                    devices.append(self._fleet.facts(station, measured))
            if len(devices) == len(stations):
                return devices

    def plan(self, shape: Shape, everywhere: bool = False) -> Plan:
        fleet, strategy = self._fleet, self._strategy
        if not shape.flops or (strategy.is_small(shape.flops) and not everywhere):
            return strategy.plan(shape, [], fleet.profile)
        while True:
            devices = self.build(strategy.wants_measured_rates(shape, len(self._healthy())))
            try:
                return strategy.plan(shape, devices, fleet.profile, everywhere)
            except ConfigError as error:
                short = [s for s in self._healthy() if fleet.budget_bytes(s) < s.budget_bytes]
                if not short:
                    raise
                self._lose(short[0], DeviceError(f"it is out of memory: {error}"))

    def equip(
        self, plan: Plan, everywhere: bool = False, ample: bool = False
    ) -> tuple[Plan, Outfit]:
        """This plan or a smaller one, with all its memory in hand before anything is written.

        With `ample`, also the buffers that it would need if the workers' shares moved.
        """
        while (outfit := self._try_to_equip(plan, ample)) is None:
            plan = self.plan(plan.shape, everywhere)
        return plan, outfit

    @contextmanager
    def surviving(self, station: Station, wanted_bytes: int) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            self.take_failure(station, error, wanted_bytes)

    def take_failure(self, station: Station, error: DeviceError, wanted_bytes: int) -> None:
        """A shortage halves the device's budget. Any other failure ends its part in the call."""
        if isinstance(error, OutOfDeviceMemoryError) and (
            budget := self._fleet.shrink(station, wanted_bytes)
        ):
            self._tally.trouble(f"{station.name} ran out of memory, so it gets {budget} bytes")
        else:
            self._lose(station, error)

    def _try_to_equip(self, plan: Plan, ample: bool) -> Outfit | None:
        watch, tally = current_watch(), self._tally
        timed = watch is not None and watch.timed
        stations = {station.name: station for station in self._healthy()} if plan.devices else {}
        outfit: Outfit = {}
        for worker, device in zip(plan.workers, plan.devices, strict=False):
            if (station := stations.get(worker.name)) is None:
                return None
            made, held_bytes = station.allocations, station.held_bytes
            with self.surviving(station, device.peak_device_bytes):
                wanted = replace(device, slots=device.ample_slots) if ample else device
                outfit[station] = station.equip(worker, wanted, timed)
            tally.allocations += station.allocations - made
            if station not in outfit:
                return None
            if worker.threads and (problem := copiers.compiled().problem):
                tally.notes.append(problem)
            if held_bytes and station.allocations > made:
                tally.notes.append(
                    f"the pools of {station.name} grew by {station.allocations - made} buffers, "
                    f"to {station.held_bytes} bytes on it and {station.staging_bytes} for staging"
                )
        return outfit

    def _healthy(self) -> list[Station]:
        if not (stations := self._fleet.stations()):
            self._strategy.note_no_devices()
        lost = self._tally.lost
        stations = [station for station in stations if station.name not in lost]
        if lost and not stations and not self._may_use_blas:
            causes = "; ".join(f"{name}: {error}" for name, error in lost.items())
            raise DeviceError(f"no device is left and use_blas is False ({causes})")
        return stations

    def _lose(self, station: Station, error: DeviceError) -> None:
        self._fleet.record_failure(station)
        self._tally.lost[station.name] = str(error)
        self._tally.trouble(f"{station.name} failed, and its tiles went to the others: {error}")
