"""Runs models in vLLM, one after another in the same processes, as a start takes long."""

import json
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import torch

import narrowgauge

VOCABULARY = 211
PROMPT = np.random.default_rng(0).integers(0, VOCABULARY, 20).tolist()
NEW_TOKENS = 4

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    # With AMX, vLLM's own 4-bit product would round its input to int8.
    "VLLM_CPU_INT4_W4A8": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
DEFAULTS = {
    "distributed_executor_backend": "external_launcher",
    "dtype": "float32",
    "enforce_eager": True,
    "gpu_memory_utilization": 0.2,
    "kv_cache_memory_bytes": 2**24,
    "max_logprobs": VOCABULARY,
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 20,
    "quantization": "narrowgauge",
    "skip_tokenizer_init": True,
}


def loopback_store():
    """A rendezvous that, unlike torch's own, listens on no other interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return torch.distributed.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def start(jobs, ranks):
    """`jobs` is a JSON file of names and arguments of `run`. Results are written beside it."""
    stores = [loopback_store() for _ in json.loads(jobs.read_text())]
    ports = [str(store.port) for store in stores]
    shared = os.environ | ENVIRONMENT | {"WORLD_SIZE": str(ranks)}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, jobs, *ports],
            env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(timeout=1800) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def describe(model):
    return {
        "bytes": {name: each.nbytes for name, each in model.named_buffers()},
        "devices": sorted({each.device.type for each in model.buffers()}),
        "parameters": [name for name, each in model.named_parameters() if each.numel()],
        "key_scales": [m._k_scale_float for m in model.modules() if hasattr(m, "_k_scale_float")],
    }


def as_rows(places):
    return [[place[token].logprob for token in range(VOCABULARY)] for place in places]


def refusal_of_a_reload(engine):
    try:
        engine.collective_rpc("reload_weights")
    except narrowgauge.InvalidArgument as error:
        return str(error)
    return ""


def run(*, reload_first=False, **arguments):
    """`arguments` are those of `vllm.LLM`."""
    import vllm

    # Even in eager mode vLLM compiles some small functions, which takes longer than all the rest.
    torch.compiler.set_stance("force_eager" if arguments.get("enforce_eager", True) else "default")
    engine = vllm.LLM(**DEFAULTS | arguments, tensor_parallel_size=int(os.environ["WORLD_SIZE"]))
    reload_refusal = refusal_of_a_reload(engine) if reload_first else ""
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": VOCABULARY}
    (text,) = engine.generate(
        {"prompt_token_ids": PROMPT},
        vllm.SamplingParams(**greedy, max_tokens=NEW_TOKENS, prompt_logprobs=VOCABULARY),
        use_tqdm=False,
    )
    singles = engine.generate(
        [{"prompt_token_ids": [token]} for token in PROMPT],
        vllm.SamplingParams(**greedy, max_tokens=1),
        use_tqdm=False,
    )
    return {
        "tokens": PROMPT + list(text.outputs[0].token_ids),
        "logprobs": as_rows(text.prompt_logprobs[1:] + list(text.outputs[0].logprobs)),
        "singles": as_rows(single.outputs[0].logprobs[0] for single in singles),
        "reload_refusal": reload_refusal,
        **engine.apply_model(describe)[0],
    }


def main(jobs, ports):
    from vllm.distributed import cleanup_dist_env_and_memory

    for (name, arguments), port in zip(json.loads(jobs.read_text()).items(), ports, strict=True):
        os.environ["MASTER_PORT"] = port
        try:
            result = run(**arguments)
        except Exception as error:
            result = {"error": str(error), "traceback": traceback.format_exc()}
        cleanup_dist_env_and_memory()
        if os.environ["RANK"] == "0":
            jobs.with_name(f"{name}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
