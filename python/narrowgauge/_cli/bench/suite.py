"""The benchmarks whose figures docs/performance.md gives."""

GPU = (
    "linear",
    "linear --scheme mxfp8,mxfp4,nvfp4 --weight-only --no-peers",
    "linear --scheme w8a8-fp8,mxfp8,mxfp4 --math fast --rows 256,4096 --no-peers",
    "linear --scheme w4a16 --kernel cuda.mma --no-peers",
    "norm",
    "moe",
    "attention",
    "model --scheme w4a16 --prompt-tokens 128",
    "model --scheme w4a16 --prompt-tokens 128 --batch 16",
    "model --scheme w8a8-fp8 --prompt-tokens 128",
    "model --scheme w8a8-fp8 --prompt-tokens 4096",
    "model --scheme w4a16 --prompt-tokens 128 --random qwen3-30b-a3b",
)

_HOST_SCHEMES = ("none", "w8a16", "w4a16", "w8a8-fp8", "w4a8-int8", "w4a8-fp8", "mxfp4", "nvfp4")

HOST = (
    "linear",
    "moe",
    "attention",
    "model --scheme w4a16 --head-scheme w4a16 --math fast --llama-bench llama-bench",
    "model --scheme w8a8-int8 --head-scheme w8a8-int8 --llama-bench llama-bench",
    *(f"model --scheme {name} --head-scheme {name}" for name in _HOST_SCHEMES),
)
