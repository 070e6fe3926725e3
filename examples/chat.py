"""Chat with SmolLM2-135M-Instruct, compiled by Stepwell. An empty line ends the chat.

The model and its tokenizer come from huggingface.co. Install the extra `examples` first.
"""

import argparse
import sys
import time
from collections.abc import Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import stepwell

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "<|im_start|>system\nYou are a helpful AI assistant."
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class Conversation:
    """The model reads each token once, and its cache carries them to the next call."""

    def __init__(self, model: stepwell.Model) -> None:
        self.model, self.length = model, 0
        self.cache = {
            spec.name: np.zeros((1, spec.shape[1], 0, spec.shape[3]), spec.dtype)
            for spec in model.inputs
            if spec.name.startswith("past_key_values")
        }

    def read(self, tokens: list[int]) -> int:
        """The likeliest token to follow."""
        start, self.length = self.length, self.length + len(tokens)
        feeds = self.cache | {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, self.length), np.int64),
            "position_ids": np.arange(start, self.length)[np.newaxis],
        }
        outputs = self.model.run({spec.name: feeds[spec.name] for spec in self.model.inputs})
        self.cache = {n: outputs[n.replace("past_key_values", "present")] for n in self.cache}
        return int(outputs["logits"][0, -1].argmax())

    def reply(self, prompt: list[int], end: int, limit: int) -> Iterator[int]:
        token = self.read(prompt)
        for _ in range(limit):
            if token == end:
                return
            yield token
            token = self.read([token])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help="your own export, in place of the hub's 4-bit one")
    parser.add_argument("--limit", type=int, default=256, help="tokens in a reply")
    options = parser.parse_args()
    try:
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
        path = options.model or hf_hub_download(REPOSITORY, "onnx/model_q4.onnx")
    except OSError as error:
        parser.exit(2, f"cannot get the model or its tokenizer: {error}\n")

    conversation, end = Conversation(stepwell.compile(path)), tokenizer.token_to_id("<|im_end|>")
    while print("> ", end="", flush=True) or (line := sys.stdin.readline().strip()):
        prompt = tokenizer.encode(("" if conversation.length else SYSTEM) + TURN.format(line)).ids
        stream, started, count = tokenizer.decode_stream(), time.perf_counter(), 0
        for token in conversation.reply(prompt, end, options.limit):
            print(stream.step(token) or "", end="", flush=True)
            count += 1
        print(f"\n({count} tokens in {time.perf_counter() - started:.2f} s)")


if __name__ == "__main__":
    main()
