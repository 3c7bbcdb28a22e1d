"""Flags in print: as help, as the manual's tables, and as a line that repeats a run."""

import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import fields

from caldgemm.cli.bench.flags import FLAGS, IGNORED, SECTIONS, Flag
from caldgemm.cli.bench.options import CUDA, OPENCL
from caldgemm.config import Config, Placement
from caldgemm.device_filter import parse_filter
from caldgemm.diagnostics.workload import Workload

_INTRODUCTION = """\
usage: dgemm_bench [FLAG [VALUE]]...

Times C = alpha * op(A) * op(B) + beta * C from host memory to host memory.
A setting that is not given is chosen for you. A 0 after a switch turns it off: -Oq 0."""
_NOTES = """\
Notes:
  Sizes in bytes take a unit: 512MiB, 4GB, or 4G for 4 GiB. Long flags also take --tile=512.
  Only in that form may a file's name begin with a dash.
  A negative -j, or a -jm below 1, holds the share by turning stealing off, unless -s is given.
  A device that -y names must exist. One that -/ or a placement flag names is skipped if absent.
  All OpenCL platforms are searched unless -F names one, and -Y has no default limit.
  Rows are padded to an odd multiple of 8 doubles. -R does not reset C, unless it is from a file.
  -x makes one call, from C = 0. With -_, files are first copied into pinned memory.
  With -v, Kernel counts 2k-1 flops an element, and -9 adds a line of rates whose first kernel
  rate includes the wait before each launch.
  As in CALDGEMM's examples, -se stands for -s, and -I needs no number."""
_COLUMN = 30
_WIDTH = 100
# The first flag for each target, which is the one that takes any value.
_NAMES = {flag.target: flag.names[0] for flag in reversed(FLAGS)} | {"gpu_ratio": "-j"}


def help_text() -> str:
    parts = [_INTRODUCTION]
    for title, section in SECTIONS.items():
        rows = [f"  {_synopsis(flag):{_COLUMN}} {flag.meaning}" for flag in section]
        parts.append("\n".join([f"{title}:", *rows]))
    ignored = textwrap.wrap(" ".join(flag.spellings for flag in IGNORED), _WIDTH - 2)
    parts.append("\n  ".join(["CALDGEMM's flags that are accepted and have no effect:", *ignored]))
    return "\n\n".join([*parts, _NOTES])


def markdown_tables() -> str:
    def cell(flag: Flag) -> str:
        return "`" + _synopsis(flag).replace("|", r"\|") + "`"

    ignored: dict[str, list[str]] = {}
    for flag in IGNORED:
        ignored.setdefault(flag.meaning, []).append(cell(flag))
    tables = {
        title: [(cell(flag), flag.meaning) for flag in section]
        for title, section in SECTIONS.items()
    }
    tables["Accepted, with no effect"] = [(" ".join(c), meaning) for meaning, c in ignored.items()]
    lines = []
    for title, rows in tables.items():
        lines += [f"### {title}", "", "| Flag | Meaning |", "|-|-|"]
        lines += ["| {} | {} |".format(flag, text.replace("<N>", "N")) for flag, text in rows]
        lines.append("")
    return "\n".join(lines)


def command_line(workload: Workload, config: Config) -> str:
    """Return the dgemm_bench line that runs this product with these settings."""
    words = ["dgemm_bench"]
    for field in fields(workload):
        value = getattr(workload, field.name)
        if field.name in ("m", "n", "k") or value != field.default:
            words += _words(field.name, value)
    if config.devices is not None and not parse_filter(config.devices):
        words += ["-c", *_words("tile", config.tile), *_words("blas_threads", config.blas_threads)]
    else:
        words += {None: ["--auto"], False: ["-g"], True: ["-c", "-g"]}[config.use_blas]
        for field in fields(config):
            if field.name not in ("use_blas", "placement", "backend"):
                words += _words(field.name, getattr(config, field.name))
        words += _words(
            "backend_number", {"opencl": OPENCL, "cuda": CUDA}.get(config.backend or "")
        )
    return shlex.join([*words, *_placement_words(config.placement or Placement())])


def _synopsis(flag: Flag) -> str:
    return f"{', '.join(flag.names)} {flag.kind.placeholder}".strip()


def _words(target: str, value: object) -> list[str]:
    name = _NAMES[target]
    if value is None:
        return []
    flag = next(flag for flag in FLAGS if name in flag.names)
    if isinstance(value, bool):
        return [name] if value and not flag.kind.placeholder else [name, str(int(value))]
    word = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return [name, word] if flag.kind.is_value(word) else [f"{flag.names[-1]}={word}"]


def _placement_words(placement: Placement) -> Iterator[str]:
    for field in fields(placement):
        name, value = _NAMES[field.name], getattr(placement, field.name)
        if "<d>" not in name:
            yield from _words(field.name, value or None)
            continue
        for device, core in enumerate(value):
            if core is not None:
                yield from (name.replace("<d>", str(device)), str(core))
