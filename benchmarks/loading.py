"""How long a checkpoint of very many small tensors takes to load, as an FP8 MoE release has them.

python -m benchmarks.loading
"""

import argparse
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks.tables import print_table
from warmstate import LLM
from warmstate.runtime.models.shapes import with_experts
from warmstate.runtime.synthetic import TINY, write_model

TENSORS_PER_EXPERT = 3 * len(TINY["layer_types"])


def write_checkpoint(folder: Path, experts: int) -> int:
    """Writes one file with a tensor for each matrix of each expert, and gives the number of tensors."""
    path = write_model(folder, with_experts(TINY, experts, top_k=2, intermediate=16)) / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if ".experts." in name]:
        at, _, fused = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else ["down_proj"]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{at}.{expert}.{part}.weight"] = rows.clone()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    return len(tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, nargs="+", default=[15_000, 60_000])
    rows = []
    for wanted in parser.parse_args().tensors:
        with tempfile.TemporaryDirectory() as folder:
            count = write_checkpoint(Path(folder), -(-wanted // TENSORS_PER_EXPERT))
            started = time.perf_counter()
            LLM(folder, device="cpu", cache_memory="16MiB", max_model_len=2048)
            seconds = time.perf_counter() - started
        rows.append([f"{count:,}", f"{seconds:.1f}", f"{1e6 * seconds / count:.0f}"])
    print_table(["tensors", "seconds until ready", "µs a tensor"], rows)


if __name__ == "__main__":
    main()
