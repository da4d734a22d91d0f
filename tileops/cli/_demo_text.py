"""Answer a prompt with a trained model."""

from typing import Any

import torch
from transformers import AutoTokenizer, TextStreamer

from tileops.cli._common import print_served, printable, served_rows
from tileops.integrations.transformers import from_pretrained, report
from tileops_core.errors import CommandError
from tileops_core.plan import record_calls


class _Streamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text, keep="\n\t"), stream_end)


def generate(
    name: str, prompt: str, new_tokens: int, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    if not prompt:
        raise CommandError("PROMPT is empty")
    try:
        model = from_pretrained(name, dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise CommandError(
            f"cannot load the model {name!r}: {error}\n"
            "Give --model a folder, or use --random llama-3-8b, which needs no download."
        ) from error
    model = model.to(device)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    print(printable(f"\n> {prompt}", keep="\n\t"), flush=True)
    streamer = _Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    with record_calls() as calls:
        tokens = model.generate(
            **inputs.to(device), max_new_tokens=new_tokens, do_sample=False, streamer=streamer
        )
    print()
    print_served(calls)
    print(f"\n{report(model)}")
    answer = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return {"prompt": prompt, "answer": answer, "kernels": served_rows(calls)}
