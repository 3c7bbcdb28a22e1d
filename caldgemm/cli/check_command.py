"""`caldgemm check`: a self-test of this machine, to paste into a bug report."""

import argparse
import json
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

from caldgemm.cli.console import Console
from caldgemm.cli.devices_command import variables_in_force
from caldgemm.device_filter import parse_filter
from caldgemm.diagnostics import self_test
from caldgemm.diagnostics.self_test import Subject, Trial
from caldgemm.errors import ConfigError
from caldgemm.system.child import Child, TrialError

JSON_VERSION = 1
_FIGURES = {
    "gflops": "{:,.1f} GFLOP/s",
    "n": "n = {}",
    "upload_gb_per_second": "up {:.1f} GB/s",
    "download_gb_per_second": "down {:.1f} GB/s",
    "error": "error {:.2g} of its limit",
}


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    console, versions = Console(parser.prog, options.json), self_test.versions()
    variables = variables_in_force()
    console.result("\n".join([*(f"{name} {it}" for name, it in versions.items()), *variables]))
    failures: list[str] = []
    try:
        subjects = self_test.find_subjects(options.devices)
    except TrialError as error:
        subjects, failures = [], [error.summary]
    devices = [_check(subject, console, failures) for subject in subjects]
    if options.json:
        fields = {"version": JSON_VERSION, "passed": not failures, "failures": failures}
        fields |= {"versions": versions, "variables": variables, "devices": devices}
        console.json(json.dumps(fields))
    console.result("\n" + ("\n".join(f"FAILED: {cause}" for cause in failures) or "PASSED"))
    return int(bool(failures))


def _check(subject: Subject, console: Console, failures: list[str]) -> dict[str, Any]:
    def shown(trials: Iterable[Trial]) -> list[dict[str, Any]]:
        entries = []
        for trial in trials:
            console.result(f"  {trial.name:30}{_outcome(trial)}")
            if trial.cause:
                failures.append(
                    f"{trial.parameters or trial.name} on {subject.name}: {trial.cause}"
                )
            entry = {"name": trial.name, "parameters": trial.parameters, "cause": trial.cause}
            entries.append(entry | {"passed": not trial.cause} | trial.figures)
        return entries

    generation = ", capability {}.{}".format(*subject.capability) if subject.capability else ""
    console.result(
        f"\n{subject.filter}  {subject.name}\n"
        f"  {subject.platform}, driver {subject.driver}, back end {subject.backend}\n"
        f"  {subject.memory_bytes / 2**30:.1f} GiB, {subject.compute_units} units{generation}"
    )
    with closing(Child()) as child:
        kernels = shown(self_test.try_kernels(child, subject))
        calls = shown(self_test.try_engine(child, subject))
    return asdict(subject) | {"kernels": kernels, "calls": calls}


def _outcome(trial: Trial) -> str:
    figures = (
        text.format(trial.figures[key]) for key, text in _FIGURES.items() if key in trial.figures
    )
    return "FAILED" if trial.cause else ", ".join(["ok", *figures])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="caldgemm check",
        description="Verify and time each kernel that a device can use, a whole product and an LU. "
        "The exit status is 0 only if all are right.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--devices", type=_filter, metavar="FILTER", help="default: the GPUs, or else the CPU"
    )
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
    return parser


def _filter(text: str) -> str:
    try:
        if parse_filter(text):
            return text
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    raise argparse.ArgumentTypeError(f"{text!r} names no device to check")
