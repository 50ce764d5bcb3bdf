"""warmstate against the best of its peers, in each cell, while all serve one GGUF file.

python -m benchmarks.same_file MODEL.gguf --contexts 16000
python -m benchmarks.same_file --shape qwen3.5-35b-a3b --layers 32 --contexts

The peers are llama.cpp in several settings, and any further `llama-server` that is given with its flags.
"""

import argparse
import contextlib
import shlex
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from matplotlib.figure import Figure

from benchmarks import peer
from benchmarks.child_server import NO_DRAFTS, OURS, ChildServer
from benchmarks.common import DEFAULT_SHAPE, model_folder
from benchmarks.grown import TABLE, grown_file
from benchmarks.speeds import GROWTH, Cell, Limits, Speeds, long_speeds, measure_limits, short_speeds
from benchmarks.tables import medians, paired_ratio, print_table
from warmstate.api.cli.client import Client
from warmstate.runtime.models.opening import open_model
from warmstate.runtime.models.shapes import SHAPES
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.weights.gguf.file import GgufFile, read_gguf
from warmstate.runtime.worker.sizing.topology import usable_cores

SERVER_BYTES = 2400 << 20  # beside the weights and the KV, as a mean over our servers and the peers'
STATES = 20  # that our cache has room for
PEER_DRAFTS = "--spec-type draft-mtp --spec-draft-n-max"


class Setting(NamedTuple):
    """One way to serve the file."""

    name: str
    flags: str
    drafts: bool = False
    program: Path | None = None  # a peer's `llama-server`


class Row(NamedTuple):
    cell: Cell
    ours: Setting
    best_peer: Setting
    speeds: tuple[float, float]
    ratio: float
    limits: Limits


def all_settings(args: argparse.Namespace) -> list[Setting]:
    def llama_cpp(flags: str, drafts: bool = False) -> Setting:
        return Setting(peer.NAME, f"{args.peer_flags} {flags}".strip(), drafts, peer.SERVER)

    def further(name: str, command: str, drafts: bool) -> Setting:
        program, *flags = shlex.split(command)
        return Setting(name, shlex.join(flags), drafts, Path(program).absolute())

    return [
        Setting(OURS, NO_DRAFTS),
        Setting(OURS, "", drafts=True),
        llama_cpp(""),
        llama_cpp("-fa off"),
        *(llama_cpp(f"{PEER_DRAFTS} {count}", drafts=True) for count in (1, 2, 3)),
        *(further(*given, drafts=False) for given in args.peer),
        *(further(*given, drafts=True) for given in args.drafting_peer),
    ]


def find_file(model: Path | None, shape: str, layers: int | None, experts: int | None) -> Path:
    """Gives the GGUF file that is named, or makes the Q4_K_M of a folder or of a shape."""
    if model:
        return model.absolute() if model.is_file() else peer.convert(model.absolute(), "Q4_K_M")
    return grown_file(shape, layers, experts) if layers else peer.convert(model_folder(shape), "Q4_K_M")


def step_bytes(file: GgufFile, streams: int) -> float:
    """The weights that a decode step reads, if each stream's experts are drawn at random."""

    def number(key: str) -> int:
        return int(file.metadata.get(f"{file.architecture}.{key}", 0))

    head = f"blk.{number('block_count') - number('nextn_predict_layers')}."
    unread = (head, TABLE, "token_embd.") if "output.weight" in file.tensors else (head, TABLE)
    chosen = 1 - (1 - number("expert_used_count") / (number("expert_count") or 1)) ** streams
    read = (tensor for tensor in file.tensors.values() if not tensor.name.startswith(unread))
    return sum(tensor.nbytes * (chosen if "_exps." in tensor.name else 1) for tensor in read)


class Comparison:
    """The cells of one context, or with a context of 0 the short ones."""

    def __init__(self, file: Path, dims: Dims, context: int, args: argparse.Namespace) -> None:
        self._file, self._dims, self._context, self._args = file, dims, context, args
        self._limits: list[Limits] = []  # before each round, since other tenants of a host move them
        self._slots = args.conversations if context else 8
        self._slot_tokens = context + 2 * GROWTH
        self._kv_bytes = self._slots * self._slot_tokens * dims.kv_bytes_per_token(2)

    def run(self, settings: list[Setting]) -> list[Row]:
        """Tries every setting in the first round, and in later ones those that were fastest at something."""
        rounds: dict[Setting, list[Speeds]] = {setting: [] for setting in settings}
        for number in range(self._args.rounds):
            self._limits.append(measure_limits(self._args.threads))
            print(self._limits[-1], file=sys.stderr)
            for batch in self._batches(list(rounds)[:: -1 if number % 2 else 1]):
                for setting, speeds in self._measure(batch).items():
                    print(*setting[:2], *(f"{speed:.4g}" for speed in speeds.values()), file=sys.stderr)
                    rounds[setting].append(speeds)
            rows = _rows(rounds, Limits(*map(statistics.median, zip(*self._limits, strict=True))))
            kept = {setting for row in rows for setting in (row.ours, row.best_peer)}
            rounds = {setting: speeds for setting, speeds in rounds.items() if setting in kept}
        return rows

    def _batches(self, settings: list[Setting]) -> list[list[Setting]]:
        """Groups the servers that are up at once: as many as memory allows."""
        needed = self._file.stat().st_size + self._kv_bytes + SERVER_BYTES
        size = max(psutil.virtual_memory().available // needed, 1)
        return [settings[first : first + size] for first in range(0, len(settings), size)]

    def _measure(self, settings: list[Setting]) -> dict[Setting, Speeds]:
        with contextlib.ExitStack() as stack:
            clients = {setting: Client(stack.enter_context(self._serve(setting))) for setting in settings}
            for client in clients.values():
                client.http.headers["Connection"] = "close"  # a peer may drop one that it has left open
            if not self._context:
                return short_speeds(clients, self._dims.vocab)
            return long_speeds(clients, self._context, self._args.conversations, self._dims.vocab)

    @contextlib.contextmanager
    def _serve(self, setting: Setting) -> Iterator[str]:
        flags, threads = shlex.split(setting.flags), self._args.threads
        if setting.program:
            room = ["-np", str(self._slots), "-c", str(self._slots * self._slot_tokens)]
            with peer.serve(self._file, threads, [*room, *flags], setting.program) as url:
                yield url
        else:
            cache = 2 * self._kv_bytes + STATES * self._dims.state_bytes(2)
            with ChildServer(self._file, "--threads", threads, "--cache-memory", cache, *flags) as child:
                yield child.url


def _rows(rounds: dict[Setting, list[Speeds]], limits: Limits) -> list[Row]:
    """Pairs each of our settings with the best peer in each cell. Where we draft, a peer may, but need not."""
    speeds = {setting: medians(own) for setting, own in rounds.items()}
    rows = []
    for ours in (setting for setting in rounds if not setting.program):
        peers = [setting for setting in rounds if setting.program and (ours.drafts or not setting.drafts)]
        for cell, speed in speeds[ours].items():
            best = max(peers, key=lambda setting: speeds[setting][cell])
            ratio = paired_ratio(rounds[ours], rounds[best], cell)
            rows.append(Row(cell, ours, best, (speed, speeds[best][cell]), ratio, limits))
    return rows


def draw(rows: list[Row], path: Path) -> None:
    cells = list(dict.fromkeys(row.cell for row in rows))
    figure = Figure(figsize=(7.5, 0.8 + 0.45 * len(cells)), layout="constrained")
    axes = figure.subplots()
    for drafts, label in ((False, "without drafts"), (True, "with drafts")):
        own = [row for row in rows if row.ours.drafts == drafts]
        places = [cells.index(row.cell) + 0.4 * drafts for row in own]
        bars = axes.barh(places, [row.ratio for row in own], 0.38, label=label)
        axes.bar_label(bars, [f" {row.ratio:.2f} × {row.best_peer.name}" for row in own], fontsize=8)
    axes.axvline(1, color="grey", linestyle="--", linewidth=1)
    axes.set_yticks([place + 0.2 for place in range(len(cells))], [cell.name for cell in cells])
    axes.set_xlabel("times the speed of the best peer")
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a GGUF file or a folder, in place of --shape")
    parser.add_argument("--shape", choices=SHAPES, default=DEFAULT_SHAPE)
    parser.add_argument("--layers", type=int, help="cut --shape to this many layers, a multiple of 4")
    parser.add_argument("--experts", type=int, help="with --layers, cut each layer to this many experts")
    parser.add_argument("--contexts", type=int, nargs="*", default=[16000, 64000], help="besides the short cells")
    parser.add_argument("--conversations", type=int, default=4, help="at once, in each context's last cell")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--peer-flags", default=peer.FLAGS, help=f"for {peer.NAME}")
    for flag in ("--peer", "--drafting-peer"):
        parser.add_argument(flag, nargs=2, action="append", default=[], metavar=("NAME", "'PROGRAM FLAGS'"))
    parser.add_argument("--without", nargs="+", default=[], metavar="NAME", help="leave out these peers, or `drafts`")
    parser.add_argument("--chart", type=Path, help="where to draw the ratios")
    args = parser.parse_args()

    peer.build()
    path = find_file(args.model, args.shape, args.layers, args.experts)
    file, dims = read_gguf(path), open_model(str(path)).dims
    has_head = any(".nextn." in name for name in file.tensors)
    may_draft = has_head and "drafts" not in args.without
    settings = [s for s in all_settings(args) if s.name not in args.without and (may_draft or not s.drafts)]
    rows = Comparison(path, dims, 0, args).run(settings)
    # A long prompt takes minutes. So of each peer's settings with drafts, only one that has won a cell goes on.
    settings = [s for s in settings if not s.drafts or any(s in (row.ours, row.best_peer) for row in rows)]
    for context in args.contexts:
        rows += Comparison(path, dims, context, args).run(settings)

    def line(row: Row) -> list[str]:
        limit = row.limits.speed(row.cell, dims, step_bytes(file, row.cell.streams), is_quantized=True)
        speeds = (f"{speed:.1f} ({speed / limit:.0%})" for speed in row.speeds)
        drafts = "allowed" if row.ours.drafts else "off"
        return [row.cell.name, drafts, *speeds, f"{row.ratio:.2f}", " ".join(row.best_peer[:2])]

    print(f"{path.name}, {args.threads} threads, medians of {args.rounds}. Limits:")
    print(*dict.fromkeys(row.limits for row in rows), "", sep="\n")
    print_table(["tokens/s (share of the limit)", "drafts", OURS, "best peer", "ratio", "which is"], map(line, rows))
    if args.chart:
        draw(rows, args.chart)


if __name__ == "__main__":
    main()
