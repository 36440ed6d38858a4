r"""A CUDA runtime that computes nothing, and the project's one model of a GPU's time.

On it, torch's real CUDA build runs all its host code at real model sizes, with no GPU: argument checks, the allocator,
graph capture, NCCL and Triton's compiler. It needs g++ and CUDA 13's headers (CUDA_HOME). From the checkout's root:

    python bench/nullcuda/measure.py sft delta    # named workloads, each with its floor; with no name, all of them

    FAKES=$(bench/nullcuda/setup)                 # or any command of your own
    bench/nullcuda/run --card 4090 train.py --model.source $FAKES/Qwen3-8B --lora.rank 16 \
        --data.train $FAKES/rows.jsonl --out $(mktemp -d) --hooks bench/nullcuda/count.py:hook

`setup` makes a venv, the library and fake models in NULLCUDA_HOME. NULLCUDA_VENV names a venv to use instead.

Counted: launches, waits, replays, captures, peak memory, the graphs' pools, and decoding's rows and attention grid.
Modelled: time, by roofline.py. It leaves out the host, caches, communication, empty blocks and slow kernels.
Not shown: values. Only small integer tensors are real, and other numbers read as 0, so every first-use check passes.
cuDNN is off, and cuBLAS checks no arguments.
"""
