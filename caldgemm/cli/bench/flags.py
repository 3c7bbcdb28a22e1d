"""The one table of flags, from which the parser, the help and the manual's tables come."""

from dataclasses import dataclass

from caldgemm.cli.bench import values as v
from caldgemm.config import BALANCINGS, EMULATION_WORDS


@dataclass(frozen=True)
class Flag:
    spellings: str  # with spaces between them; a final <d> stands for a device's number
    kind: v.Kind
    target: str | None  # the field of Config, or else of Options, that it sets; None for no effect
    meaning: str

    @property
    def names(self) -> list[str]:
        return self.spellings.split()


def _ignored(kind: v.Kind, meaning: str, names: str) -> list[Flag]:
    return [Flag(name, kind, None, meaning) for name in names.split()]


_BACKEND = v.choice("0..3", {str(number): number for number in range(4)})
_GPU_C = v.choice("0|1", {"0": False, "1": True, "-1": None})
_OUTPUT = v.choice("g|c", {"g": "device", "c": "host", "device": "device", "host": "host"})
_SMALL_TILES = v.choice("0|1|2", {"0": False, "1": True, "2": None})
_BALANCING = v.choice(
    "0|1|2", {word: name for i, name in enumerate(BALANCINGS) for word in (str(i), name)}
)
_ROUNDING = v.choice("on|force|off", {name: name for name in ("on", "force", "off")})
_EMULATION = v.choice("auto|on|off", EMULATION_WORDS)
_RANKING = v.choice("speed|energy", {name: name for name in ("speed", "energy")})

COMMON = [
    Flag("-m --rows", v.COUNT, "m", "rows of C (4096)"),
    Flag("-n --columns", v.COUNT, "n", "columns of C (4096)"),
    Flag("-w --depth", v.COUNT, "k", "k, the inner dimension (1024)"),
    Flag("-g --gpu", v.SWITCH, "gpu", "multiply on the devices (the default)"),
    Flag("-c --cpu", v.SWITCH, "cpu", "multiply on CPU BLAS; with -g, on both"),
    Flag("--devices", v.FILTER, "devices", "which devices: gpu, nvidia:gpu:0,2, cpu, none"),
    Flag("-_ --pinned", v.SWITCH, "pinned", "keep the matrices in pinned memory"),
    Flag("-h --tile", v.AUTOMATIC, "tile", "edge of a tile of C"),
    Flag("-e --verify", v.SWITCH, "verify", "hold every element to DGEMM's error bound"),
    Flag("-7 --quick-verify", v.SWITCH, "quick_verify", "check the result in O(n^2) time"),
    Flag("-R --repeats", v.POSITIVE, "repeats", "calls to make, with a result for each (1)"),
    Flag("--json", v.SWITCH, "json", "print one JSON object for each call, and nothing else"),
]
PROBLEM = [
    Flag("-1 --trans-a", v.SWITCH, "trans_a", "A is stored transposed"),
    Flag("-2 --trans-b", v.SWITCH, "trans_b", "B is stored transposed"),
    Flag("--alpha", v.REAL, "alpha", "the factor of the product (-1)"),
    Flag("--beta", v.REAL, "beta", "the factor of the old C (1)"),
    Flag("-3", v.switch(1.0, None), "alpha", "alpha = 1"),
    Flag("-#", v.switch(0.0, None), "beta", "beta = 0"),
    Flag("-4", v.POSITIVE, "square_within", "m = n = N, rounded down to whole tiles"),
    Flag("-6", v.POSITIVE, "square_tiles", "m = n = N tiles"),
    Flag("-H", v.AUTOMATIC, "reduced_tile", "run with this smaller tile; -4 and -6 keep -h"),
    Flag("-W", v.AUTOMATIC, "reduced_k", "run with this smaller k; matrices and buffers keep -w"),
    Flag("-L --hpl", v.SWITCH, "hpl", "HPL's layout; each repeat shrinks m and n by k"),
    Flag("-P", v.AUTOMATIC, "hpl_pitch", "the leading dimension of that layout"),
    Flag("-E --seed", v.COUNT, "seed", "seed of A and B (0: a new one each run)"),
    Flag("-f", v.SWITCH, "unfilled", "leave the matrices at zero"),
]
RUNS = [
    Flag("-r", v.POSITIVE, "inner_repeats", "products in each call, timed together (1)"),
    Flag("-8 --no-warm-up", v.SWITCH, "no_warm_up", "skip the small, silent first product"),
    Flag("-- --torture", v.POSITIVE, "torture", "N rounds of C -= AB, C += AB; sets m = n = 86016"),
    Flag("-Oa --side-queue", v.SWITCH, "side_queue", "multiply through Engine.submit"),
    Flag("-Or", v.COUNT, "side_threshold", "with -Oa, BLAS runs if m, n or k is below N (480)"),
    Flag("--auto", v.SWITCH, "auto", "let the library choose the workers, in place of -c and -g"),
    Flag("-O", _BACKEND, "backend_number", "1: OpenCL; 2: CUDA; 3: BLAS alone; 0 (CAL): GPU_C=0"),
    Flag("-z", v.SWITCH, "threaded", "-z 0: one device, one copying thread and no stealing"),
    Flag("-l", v.SWITCH, "automatic_tile", "choose the tile, up to -h; -l 0: -h, or else 4096"),
    Flag("-KN --blas-threads", v.AUTOMATIC, "blas_threads", "threads that multiply on the CPU"),
    Flag("-@ --avoid-cores", v.LIST, "avoid_cores", "cores that the engine leaves alone"),
    Flag("-p --interleave", v.SWITCH, "interleave", "spread host memory over the NUMA nodes"),
]
FILES = [
    Flag("--a", v.FILE, "a", "read A from a .npy file"),
    Flag("--b", v.FILE, "b", "read B from a .npy file"),
    Flag("--c", v.FILE, "c", "read the old C from a .npy file (zero without one)"),
    Flag("--out", v.FILE, "out", "write the result to a .npy file"),
    Flag("-x --load-dump", v.FILE, "load_dump", "run the product in a CALDGEMM dump"),
    Flag("-u --dump", v.SWITCH, "dump", "write the product to the first free dump<N>.out"),
]
DEVICES = [
    Flag("-F --platform", v.INDEX, "platform", "use only this OpenCL platform"),
    Flag("-Fc", v.SWITCH, "cpus_count", "use OpenCL CPU devices beside the GPUs"),
    Flag("-y", v.INDEX, "only_device", "use only this one of the devices (-1: all)"),
    Flag("-Y", v.AUTOMATIC, "most_devices", "use at most N devices"),
    Flag("-Ya", v.AUTOMATIC, "most_main_devices", "likewise, except with -Oa"),
    Flag("-/", v.LIST, "device_order", "these devices come first, in this order"),
    Flag(
        "--device-memory", v.BYTES, "device_memory", "most memory to use on a device, as in 512MiB"
    ),
    Flag("-Ox", v.SWITCH, "exclude_cpu_from_context", "keep the CPU device out of the context"),
    Flag("-G<d>", v.INDEX, "feed_cores", "core that feeds device d, as in -G1 12"),
    Flag("-U<d>", v.INDEX, "merge_cores", "first core that stages and merges for device d"),
    Flag("-UA<d>", v.INDEX, "allocation_cores", "core that first touches device d's host buffers"),
]
TUNING = [
    Flag("-Oc --gpu-c", _GPU_C, "gpu_c", "1: the device applies beta; 0: the host merges"),
    Flag("-o --output", _OUTPUT, "output", "kernels write to device (g) or host (c) memory"),
    Flag("-A --overlap", v.SWITCH, "overlap", "transfers overlap kernels"),
    Flag("-Oq --simple-queuing", v.SWITCH, "simple_queuing", "enqueue ahead, ordered by events"),
    Flag("-Op --preallocate", v.COUNT, "preallocate", "reserve for N by N tiles at the start"),
    Flag("-bb --bbuffers", v.AUTOMATIC, "bbuffers", "most panels of B kept on a device"),
    Flag("--k-tile", v.AUTOMATIC, "k_tile", "depth of a panel"),
    Flag("-X --strips", v.SWITCH, "strips", "a strip of C for each device; -X 0: round robin"),
    Flag("-Xb --balancing", _BALANCING, "balancing", "balance strips by count, area or speed"),
    Flag("-= --copy-threads", v.AUTOMATIC, "copy_threads", "threads that stage and merge"),
    Flag("-Ol --plugin", v.PLUGIN, "plugin", "kernel plugin, .so or .py"),
    Flag("-Ot --plugin-transpose", v.SWITCH, "plugin_transpose", "use its transposition kernel"),
    Flag("--work-group", v.WORK_GROUP, "work_group", "the kernel's local size"),
    Flag(
        "--emulation", _EMULATION, "emulation", "certified FP64 emulation on INT8 (auto: if faster)"
    ),
    Flag("--range-rounding", _ROUNDING, "range_rounding", "round awkward launch ranges up"),
]
SHARING = [
    Flag("-j --gpu-ratio", v.SIGNED_SHARE, "share", "the devices' first share; negative: held"),
    Flag("-jm", v.SHARE, "most_share", "the most that the devices' share may be"),
    Flag("-s --dynamic", v.SWITCH, "dynamic", "workers steal tiles at the end of a call"),
    Flag("-J --small-tiles", _SMALL_TILES, "small_tiles", "edges go to BLAS, devices or either"),
    Flag("-S", v.SWITCH, "slow_cpu", "slow CPU: -j 1 -J 1 -s 0"),
]
OUTPUT = [
    Flag("-v --stages", v.SWITCH, "stages", "run the stages one at a time, and time each"),
    Flag("-9", v.SWITCH, "extra_figures", "more figures, with -v or with -c -g"),
    Flag("--explain", v.SWITCH, "explain", "print the plan, its bound and what may help"),
    Flag("--trace", v.FILE, "trace", "write the last call's operations for Perfetto"),
    Flag("--timeline", v.FILE, "timeline", "draw them, as .png, .svg or .pdf"),
    Flag("-q --quiet", v.SWITCH, "quiet", "omit the engine's lines, results included"),
    Flag("-5", v.SWITCH, "quiet_driver", "omit the driver's lines: set-up and progress"),
    Flag("-d --debug", v.SWITCH, "debug", "log the engine's decisions and plans on stderr"),
    Flag("-tc", v.SWITCH, "show_settings", "print the settings in force"),
    Flag("-? --help", v.NOTHING, "help", "list the flags"),
    Flag("--version", v.NOTHING, "version", "print the version"),
]
SWEEPS = [
    Flag("--sweep", v.AXIS, "sweep", "run every combination of these settings; repeatable"),
    Flag("--csv", v.FILE, "csv", "write a row for each point"),
    Flag("--plot", v.FILE, "plot", "draw the points"),
    Flag("--rank-by", _RANKING, "rank_by", "what the best point is best at (speed)"),
    Flag("--point-seconds", v.SECONDS, "point_seconds", "give up on a point after this long"),
]
MPI = [
    Flag("--mpi", v.SWITCH, "mpi", "one product over all the ranks of mpiexec"),
    Flag("--grid", v.GRID, "grid", "the grid of ranks"),
    Flag("--block", v.POSITIVE, "block", "edge of the layout's blocks (512, less for a small C)"),
]
IGNORED = [
    *_ignored(v.NOTHING, "HPL-GPU's callbacks", "-C"),
    *_ignored(v.INTEGER, "HPL-GPU's lookahead", "-Ca -Cm"),
    *_ignored(v.REAL, "HPL-GPU's shares", "-jf -js -jl"),
    *_ignored(v.INTEGER, "CALDGEMM's share penalty", "-jp"),
    *_ignored(v.REAL, "CALDGEMM's share heuristic", "-jq -jt"),
    *_ignored(v.SWITCH, "CALDGEMM's scheduling phases", "-N -M"),
    *_ignored(v.SWITCH, "printing the kernel", "-a -i"),
    *_ignored(v.SWITCH, "CAL's buffer handling", "-B -0"),
    *_ignored(v.SWITCH, "repinning workarounds", "-. -~"),
    *_ignored(v.SIGNED_OR_NOTHING, "driver synchronisation", "-I"),
    *_ignored(v.INTEGER, "driver queues, polling and locking", "-^ -, -V"),
    *_ignored(v.INTEGER, "temperature limit", "-]"),
    *_ignored(v.INTEGER, "pinning CALDGEMM's threads", "-t -K -Kb -tr -KG -KO -UB<d>"),
    *_ignored(v.INTEGER, "parallel and grouped DMA", "-* -["),
    *_ignored(v.OPTIONAL_INTEGER, "NUMA pinning", "-:"),
    *_ignored(v.SWITCH, "huge pages and page locking", "-T -!"),
    *_ignored(v.SWITCH, "CALDGEMM's thread handling", "-Z -ts -rr"),
    *_ignored(v.SWITCH, "queuing variants", "-Oe -OQ -OM"),
    *_ignored(v.SWITCH, "pipelined calls", "-Ap -Ab"),
    *_ignored(v.INTEGER, "pipelined calls", "-Aq"),
    *_ignored(v.SWITCH, "the side queue's DTRSM and devices", "-Od -Ob -Yu"),
    *_ignored(v.INTEGER, "the side queue's DTRSM and devices", "-Os"),
    *_ignored(v.SWITCH, "CALDGEMM's debugging aids", "-b -% -Q"),
    *_ignored(v.SWITCH_NAMED_K, "CALDGEMM's debugging aids", "-k"),
    *_ignored(v.INTEGER, "forcing a kernel type", "-if"),
]

SECTIONS = {
    "Common flags": COMMON,
    "The problem": PROBLEM,
    "The run": RUNS,
    "Files": FILES,
    "Devices": DEVICES,
    "Transfers and kernels": TUNING,
    "Sharing the work": SHARING,
    "Output": OUTPUT,
    "Sweeps": SWEEPS,
    "MPI": MPI,
}
FLAGS = [flag for section in (*SECTIONS.values(), IGNORED) for flag in section]
# CALDGEMM ignores a flag's unknown suffix, and one of its own examples relies on that.
MISSPELLINGS = {"-se": "-s"}


def targets(*sections: list[Flag]) -> list[str]:
    return [flag.target for section in sections for flag in section if flag.target]
