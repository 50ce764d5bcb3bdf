"""warmstate serve."""

import contextlib
import json
import os
from typing import Annotated, Any

from typer import Argument, Option

from warmstate.cache.policies import POLICIES
from warmstate.runtime.config import Device, DType, EngineConfig, KvCacheDType, Quantization
from warmstate.runtime.errors import StartupError
from warmstate.runtime.scheduling.router import Routing

API_KEY_VARIABLE = "WARMSTATE_API_KEY"


def serve(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    data_parallel_size: Annotated[int, Option("--data-parallel-size", "-dp", min=1, help="Ranks.")] = 1,
    tensor_parallel_size: Annotated[
        int, Option("--tensor-parallel-size", "-tp", min=1, help="Workers that split the model, for each rank.")
    ] = 1,
    api_server_count: Annotated[int, Option(min=1, help="API processes, which share the port.")] = 1,
    device: Annotated[Device, Option(help="auto takes GPUs if there are any.")] = "auto",
    dtype: Annotated[DType, Option(help="auto is bfloat16.")] = "auto",
    kv_cache_dtype: Annotated[KvCacheDType, Option(help="fp8 halves the KV. auto is as --dtype.")] = "auto",
    quantization: Annotated[Quantization | None, Option(help="Quantise at load. int8 is for the CPU.")] = None,
    max_model_len: Annotated[int | None, Option(help="Prompt plus reply, in tokens.")] = None,
    max_num_seqs: Annotated[int | None, Option(help="Running requests on a rank.")] = None,
    max_num_batched_tokens: Annotated[int | None, Option(help="Tokens in a step.")] = None,
    max_queued_requests: Annotated[int, Option(min=0, help="Waiting requests, beyond which is a 429.")] = 2048,
    block_size: Annotated[int, Option(help="Tokens in a KV page.")] = 16,
    gpu_memory_utilization: Annotated[float, Option(help="The share of a GPU to fill.")] = 0.9,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="Do not record and replay steps.")] = False,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse prefixes.")] = True,
    cache_memory: Annotated[str | None, Option(help="States and KV on a rank, such as 2GiB.")] = None,
    cache_policy: Annotated[str, Option(help=", ".join(POLICIES))] = "adaptive",
    host_cache_memory: Annotated[str | None, Option(help="A second tier, for each rank, such as 32GiB.")] = None,
    disk_cache: Annotated[str | None, Option(metavar="DIR", help="A tier that survives restarts.")] = None,
    disk_cache_size: Annotated[str | None, Option(help="For the whole folder, such as 200GiB.")] = None,
    speculative_config: Annotated[
        str, Option(metavar="JSON", help='Drafts, as in vLLM. {"method": "none"} turns them off.')
    ] = "{}",
    routing: Annotated[Routing, Option(help="How requests find a rank.")] = "prefix",
    threads: Annotated[int | None, Option(help="For each rank.")] = None,
    ray_address: Annotated[str | None, Option(help="A cluster to use, not a private Ray.")] = None,
    served_model_name: Annotated[str | None, Option(help="The model's name in the API.")] = None,
    chat_template: Annotated[str | None, Option(help="A Jinja file, or its text.")] = None,
    default_chat_template_kwargs: Annotated[
        str, Option(metavar="JSON", help="Template variables, which a request can override.")
    ] = "{}",
    allow_special_tokens: Annotated[
        bool, Option("--allow-special-tokens", help="Read control tokens in messages as tokens, not as text.")
    ] = False,
    stream_tool_arguments: Annotated[
        bool, Option("--stream-tool-arguments", help="In chat completions, send a call in parts, as it is written.")
    ] = False,
    api_key: Annotated[
        str | None, Option(envvar=API_KEY_VARIABLE, help="Required for all data; not on /health.")
    ] = None,
    log_requests: Annotated[bool, Option(help="A line for each request, without its text.")] = True,
    placement_timeout: Annotated[float, Option(min=0, help="Seconds to wait for nodes or GPUs.")] = 600,
    heartbeat_timeout: Annotated[float, Option(min=1, help="Seconds of silence that count as a hang.")] = 10,
    drain_timeout: Annotated[float, Option(min=0, help="Seconds that open replies get after SIGTERM.")] = 30,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs. Limits that are left out are fitted to the machine."""
    engine = EngineConfig(
        device=device,
        dtype=dtype,
        kv_cache_dtype=kv_cache_dtype,
        quantization=quantization,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        block_size=block_size,
        gpu_memory_utilization=gpu_memory_utilization,
        enforce_eager=enforce_eager,
        enable_prefix_caching=enable_prefix_caching,
        cache_memory=cache_memory,
        cache_policy=cache_policy,
        host_cache_memory=host_cache_memory,
        disk_cache=disk_cache,
        disk_cache_size=disk_cache_size,
        threads=threads,
        speculative_config=_json_object("--speculative-config", speculative_config),
        tensor_parallel_size=tensor_parallel_size,
    )
    os.environ.pop(API_KEY_VARIABLE, None)  # the actors have no use for it
    with contextlib.suppress(KeyboardInterrupt):
        from warmstate.api.server import ServerConfig, run_server

        server = ServerConfig(
            model=model,
            host=host,
            port=port,
            num_ranks=data_parallel_size,
            num_api_processes=api_server_count,
            routing=routing,
            ray_address=ray_address,
            served_model_name=served_model_name,
            chat_template=chat_template,
            default_chat_template_kwargs=_json_object("--default-chat-template-kwargs", default_chat_template_kwargs),
            allow_special_tokens=allow_special_tokens,
            stream_tool_arguments=stream_tool_arguments,
            api_key=api_key,
            max_queued_requests=max_queued_requests,
            log_requests=log_requests,
            placement_timeout=placement_timeout,
            heartbeat_timeout=heartbeat_timeout,
            drain_timeout=drain_timeout,
        )
        run_server(server, engine)


def _json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise StartupError(f"{flag} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{flag} must be a JSON object")
    return value
