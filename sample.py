"""Talk to a model, ask it for one reply, have it answer a file, or serve it.

python sample.py --model runs/demo/export
python sample.py --model runs/demo/export --prompt "Why is the sky blue?"
python sample.py --model runs/demo/export --prompts questions.jsonl --out answers.jsonl
python sample.py --model runs/demo/export --serve 8000
"""

import signal
import sys
from pathlib import Path
from typing import Literal

import parallel
from puretune import decoding, files, hf
from data import DataConfig
from puretune.options import Config
from puretune.options.parsing import cli
from puretune.talk import answers, conversation, open_speaker, serving
from safeio import Rows, exit_on_user_error, require, typed


def run(
    model: str,
    prompt: str | None = None,
    system: str | None = None,
    raw: bool = False,
    max_new_tokens: int = 200,
    temperature: float = 0.0,
    seed: int = 0,
    top_p: float = 1.0,
    top_k: int = 0,
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    image: tuple[str, ...] = (),
    prompts: str | None = None,
    out: str | None = None,
    prompt_field: str | None = None,
    image_folder: str | None = None,
    quantize: Literal["nf4"] | None = None,
    build: str | None = None,
    samples: int = 1,
    plain: bool = False,
    allow_hidden: bool = False,
    serve: int | None = None,
    host: str = "127.0.0.1",
) -> None:
    """Hold a conversation with a model, or have it answer --prompt or --prompts.

    Args:
        model: An export, a checkpoint, an adapter, any Hugging Face folder, or a hub id.
        prompt: The user's turn, for one reply.
        system: A system prompt. A row of --prompts that has its own system prompt keeps it.
        raw: Continue the prompt as plain text, with no chat template. A model without a template always does.
        max_new_tokens: Cut a reply off after this many tokens.
        temperature: 0 always takes the likeliest token.
        seed: Seed for sampling.
        top_p: Draw only from the likeliest tokens that together have this probability.
        top_k: Draw only from this many of the likeliest tokens; 0 for all.
        dtype: The type to compute in. auto: bfloat16 on a GPU.
        image: Picture files. Each replaces an <image> in the prompt; if the prompt has none, they come before it.
        prompts: A file, folder or glob of rows as training reads them. In a text file, each line is a prompt.
        out: The JSON Lines file for the answers to --prompts. None: print them.
        prompt_field: The column of --prompts with the user's turn, if its name is not a usual one.
        image_folder: The folder with the pictures that the rows of --prompts name.
        quantize: Keep the blocks' matrices in 4 bits: less memory, and slower. It needs bitsandbytes.
        build: FILE.py:NAME, the function that builds a model with weights or stages of your own, as `train` takes it.
        samples: Write this many replies to each row of --prompts, one after another, as for rejection sampling.
        plain: Use only the plain formulas: no fused kernel, joined weight or graph. It is slower.
        allow_hidden: Answer --prompts though the model is not shown a part of the task, such as a column of choices.
        serve: Serve OpenAI's API on this port, or on any free one for 0. A request's settings overrule the flags.
        host: The address to serve on. Any other than this machine's own needs a key in PURETUNE_API_KEY.
    """
    image = typed(image, tuple[str, ...], "image")
    require(temperature >= 0 and max_new_tokens > 0, "--temperature must be 0 or more, and --max-new-tokens above 0")
    require(0 < top_p <= 1 and top_k >= 0, "--top-p must be above 0 and at most 1, and --top-k 0 or more")
    require(temperature or (top_p == 1 and not top_k), "--top-p and --top-k need a --temperature above 0")
    require(prompt is None or prompts is None, "give --prompt or --prompts, not both")
    has_own_turns = prompt is not None or prompts or system is not None or raw or image
    require(serve is None or not has_own_turns, "with --serve, the requests bring all prompts, turns and pictures")
    require(serve is not None or host == "127.0.0.1", "--host needs --serve")
    has_file_flags = out or prompt_field or image_folder or (allow_hidden and serve is None)
    require(prompts or not has_file_flags, "--out, --prompt-field, --image-folder and --allow-hidden need --prompts")
    require(not (image and prompts), "--image does not go with --prompts; name a row's pictures in its `images` column")
    require(not (raw and image), "--image needs the chat template, so it does not go with --raw")
    require(samples == 1 or (samples > 1 and prompts), "--samples must be at least 1, and above that needs --prompts")
    require(samples == 1 or temperature, "--samples needs a --temperature above 0, or all replies are alike")
    sampling = decoding.SampleConfig(max_new_tokens, temperature, top_p, top_k)
    with parallel.connect(shard=False, alone=prompts is None) as world:
        if prompts is None and world.rank:  # under torchrun, only a file's rows can be shared out
            return
        sources = [] if prompts is None else files.find(DataConfig(train=(typed(prompts, Rows, "prompts"),)).train)
        if out:
            answers.check_writable(Path(out), sources)
        config = Config(model=hf.ModelConfig(model, quantize=quantize), dtype=dtype, plain=plain)
        speaker = open_speaker(config, world, sampling, seed, raw, system, build)
        if sources:
            reading = DataConfig(prompt_field=prompt_field, image_folder=image_folder, allow_hidden=allow_hidden)
            answers.write(speaker, sources, reading, samples, Path(out) if out else None)
        elif serve is not None:
            serving.serve(speaker, host, serve, allow_hidden)
        elif prompt is not None:
            conversation.reply_to(speaker, prompt, image)
        else:
            conversation.hold(speaker, image)


def main() -> None:
    try:
        with exit_on_user_error():
            cli(run)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
