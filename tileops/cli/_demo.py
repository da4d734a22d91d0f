"""Run a language model on TileOPs, and show which kernel served each operator."""

import argparse
from collections.abc import Iterable
from typing import Any

import torch

from tileops import use_backend
from tileops.cli._common import (
    add_backend_option,
    add_json_option,
    choose_backend,
    device_for,
    positive_int,
    require_extra,
    write_json,
)
from tileops.serving._models import MAX_LAYERS, RANDOM_MODELS
from tileops_core.errors import CommandError
from tileops_core.provenance import provenance

FORMAT_VERSION = 1
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is the capital of France?"
# Named here too, since their module needs transformers and the parser must not.
PHASES = ("prefill", "decode", "training", "graph_decode")
JOBS = ("train", "lora", "generate", "static_generate", "graph_prefill", "layers_decode")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help=f"default: {PROMPT}")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=MODEL, help=f"a name or a folder; default: {MODEL}")
    source.add_argument(
        "--random", choices=RANDOM_MODELS, help="compare with stock PyTorch on random weights"
    )
    for option, meaning in (
        ("--new-tokens", "how many tokens to generate"),
        ("--layers", "with --random: the model's depth"),
        ("--prompt-tokens", "with --random: the prompt's length"),
    ):
        parser.add_argument(option, type=positive_int, metavar="N", help=meaning)
    work = parser.add_mutually_exclusive_group()
    work.add_argument(
        "--phase", action="append", choices=PHASES, help="with --random: only this; repeatable"
    )
    work.add_argument(
        "--job",
        action="append",
        choices=(*JOBS, "all"),
        help="with --random: time this whole job beside its rivals, and no phase; repeatable",
    )
    add_backend_option(parser)
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.random and arguments.prompt is not None:
        raise CommandError("--random has no tokenizer, so it takes --prompt-tokens and no PROMPT")
    options = (arguments.layers, arguments.prompt_tokens, arguments.phase, arguments.job)
    if not arguments.random and any(options):
        raise CommandError("--job, --phase, --layers and --prompt-tokens need --random")
    if (arguments.layers or 0) > MAX_LAYERS:
        raise CommandError(f"--layers must be at most {MAX_LAYERS:,}, got {arguments.layers:,}")
    require_extra("transformers", "hf")
    backend = choose_backend(arguments.backend)
    device = device_for(backend)
    print(f"backend {backend.name}, on {device.type}", flush=True)
    if backend.name == "reference":
        print("It is plain PyTorch. `tileops info` says what the faster backends lack.")
    header = {"format": FORMAT_VERSION, **provenance(device), "backend": backend.name}
    with use_backend(backend.name), torch.no_grad():
        if arguments.random:
            progress = _compare_random(arguments, device)
        else:
            from tileops.cli._demo_text import generate

            # The reference computes in float32, and would widen bfloat16 weights at every call.
            dtype = torch.float32 if backend.name == "reference" else torch.bfloat16
            prompt = PROMPT if arguments.prompt is None else arguments.prompt
            new_tokens = arguments.new_tokens or 48
            progress = [generate(arguments.model, prompt, new_tokens, device, dtype)]
        header["model"] = arguments.random or arguments.model
        for found in progress:
            write_json(arguments.json, header | found)
    return 0 if found.get("agrees", True) else 1


def _compare_random(
    arguments: argparse.Namespace, device: torch.device
) -> Iterable[dict[str, Any]]:
    from tileops.cli._demo_random import compare

    sizes = dict(RANDOM_MODELS[arguments.random])
    sizes["num_hidden_layers"] = arguments.layers or sizes["num_hidden_layers"]
    if arguments.job:
        return _compare_jobs(arguments, sizes, device)
    prompt_tokens, new_tokens, repeats = (16, 2, 1) if device.type == "cpu" else (2048, 32, 5)
    return compare(
        sizes,
        arguments.phase or PHASES,
        arguments.prompt_tokens or prompt_tokens,
        arguments.new_tokens or new_tokens,
        repeats,
        device,
    )


def _compare_jobs(
    arguments: argparse.Namespace, sizes: dict[str, Any], device: torch.device
) -> Iterable[dict[str, Any]]:
    from tileops._demo.jobs import Lengths
    from tileops.cli._demo_jobs import compare_jobs

    usual = Lengths(2048, 512, 128, (128, 384, 640, 1100, 2048))
    lengths = Lengths(8, 8, 2, (8,)) if device.type == "cpu" else usual
    if given := arguments.prompt_tokens:
        lengths = Lengths(given, given, lengths.new, (given,))
    lengths = lengths._replace(new=arguments.new_tokens or lengths.new)
    kinds = JOBS if "all" in arguments.job else dict.fromkeys(arguments.job)
    return compare_jobs(sizes, kinds, lengths, device)
