"""What a GPU leaves for the cache. A worker measures what else is on it, and a replay estimates that. No torch."""

from dataclasses import replace
from typing import Literal

from warmstate.cache.arena import CacheLayout
from warmstate.runtime.models.parallel import Shard
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.protocol.config import EngineConfig
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.protocol.values import format_size

WeightFormat = Literal["bf16", "fp8", "int4", "nvfp4"]

GPU_MAX_NUM_SEQS = 256
GPU_STEP_TOKENS = 8192
BYTES_PER_WEIGHT = {"fp8": 1, "int8": 33 / 32, "int4": 19 / 32, "nvfp4": 9 / 16}  # with their scales
PADDING_SLABS = 2  # past the scheduler's ids: a slot and a page that nobody owns, for padding and the graph check
GRAPH_BYTES = 512 << 20  # left on a GPU for the graphs themselves, beside their activations
CONTEXT_BYTES = 1 << 30  # CUDA's context, and its libraries' workspaces
SPARE_BYTES = 1 << 30  # left free on a GPU that other processes use too

# For the estimate alone.
ACTIVATION_WIDTHS = 20  # at its peak, a forward holds this many hidden states for each token
STREAM_COPIES = 3  # and beside them any streams: as they are, normed, and their gates
SAMPLING_BYTES_PER_LOGIT = 10


def cache_layout(config: EngineConfig, dims: Dims, budget: int) -> CacheLayout:
    """The geometry of a rank's cache. Workers that outnumber the KV heads repeat them."""
    shards = config.tensor_parallel_size
    own = _one_shard(dims, shards)
    for field in own.cache_fields("token"):
        if config.block_size % field.group_size:
            raise StartupError(
                f"block_size {config.block_size} must be a multiple of {field.group_size}: "
                "this model's indexer keeps one key for that many tokens"
            )
    state, kv = own.state_bytes(config.itemsize), own.kv_bytes_per_token(config.kv_itemsize)
    return CacheLayout(budget, shards * state, shards * kv, config.block_size, shards)


def allowed_on_gpu(config: EngineConfig, total: int, others: int = 0) -> int:
    """What one worker may take in all. What `others` hold counts only if its share does not fit beside it."""
    share = int(total * config.gpu_memory_utilization)
    return min(share, total - others - SPARE_BYTES) if others else share


def left_on_gpu(config: EngineConfig, dims: Dims, allowed: int, used: int, activations: int) -> int:
    """One worker's share of the cache. It has `used` so much at the peak of the largest step, with `activations`."""
    reserved = PADDING_SLABS * cache_layout(config, dims, 0).per_shard.slab_bytes
    if not config.enforce_eager:
        reserved += GRAPH_BYTES + activations  # graphs keep theirs in a pool of their own
    return max(0, allowed - used - reserved)


def conversations_that_fit(layout: CacheLayout, tokens: int) -> int:
    """How many can run at once with no prefix in common, each with its KV, a live state and one checkpoint."""
    pages = layout.pages_for(tokens) + 2 * layout.pages_per_slot
    return layout.num_slabs * layout.pages_per_slab // pages


def bytes_per_weight(config: EngineConfig, weights: WeightFormat) -> float:
    return config.itemsize if weights == "bf16" else BYTES_PER_WEIGHT[weights]


def as_served(config: EngineConfig, dims: Dims) -> Dims:
    """Adds the MTP head that the family's checkpoints have, unless its drafts are off. It has weights and KV."""
    return replace(dims, draft_head=dims.possible_head if config.speculative.wants_head else None)


def estimate_gpu_budget(config: EngineConfig, dims: Dims, total: int, weights: WeightFormat, is_tied: bool) -> int:
    """Estimates the cache of a rank whose GPUs have `total` bytes each. Raises StartupError if there is none."""
    shards = config.tensor_parallel_size
    tokens = config.max_num_batched_tokens or GPU_STEP_TOKENS
    width = ACTIVATION_WIDTHS * dims.hidden + (STREAM_COPIES * dims.streams.width if dims.streams else 0)
    activations = width * tokens * config.itemsize
    sampling = SAMPLING_BYTES_PER_LOGIT * min(config.max_num_seqs or GPU_MAX_NUM_SEQS, tokens) * dims.vocab
    held = weight_bytes_on_gpu(config, dims, weights, is_tied)
    used = CONTEXT_BYTES + held + activations + sampling
    budget = shards * left_on_gpu(config, dims, allowed_on_gpu(config, total), used, activations)
    if budget < cache_layout(config, dims, 0).min_budget_bytes:
        raise StartupError(
            f"a GPU of {format_size(total)} has no room for a cache beside {format_size(held)} of "
            f"{weights} weights and a step: try more memory, a larger -tp or smaller --weights"
        )
    return budget


def weight_bytes_on_gpu(config: EngineConfig, dims: Dims, weights: WeightFormat, is_tied: bool) -> int:
    """Estimates one worker's weights. The embedding and the output head are never quantised."""
    shards = config.tensor_parallel_size
    own = _one_shard(dims, shards)
    layers = own.body_parameters(active=False) + (own.draft_head.parameters if own.draft_head else 0)
    tables = (1 if is_tied else 2) * dims.vocab * dims.hidden // shards
    return int(layers * bytes_per_weight(config, weights)) + tables * config.itemsize


def _one_shard(dims: Dims, shards: int) -> Dims:
    try:
        return dims.sliced(Shard(0, shards))
    except ValueError as error:
        raise StartupError(
            f"a tensor-parallel size of {shards} would not divide the heads and MLPs: {error}"
        ) from error
