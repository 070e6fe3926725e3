"""Time a language model's tokens beside ONNX Runtime and llama.cpp.

The model is a decoder with a cache, as Optimum and the ONNX Runtime GenAI builder write them.
A .npz file beside it holds the inputs of a prompt. llama.cpp runs the GGUF files, through
llama-cpp-python.
"""

import argparse
import importlib
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's idle threads would spin

import numpy as np
from engines import Feeds, in_own_process, peak_bytes, read_feeds

GREEDY_TOKENS, PREFILL_TOKENS, TIMED_STEPS = 64, 128, 16
BANDWIDTH_BYTES = 1 << 30  # far more than any cache holds
COLUMNS = (
    *("Engine", "Threads", "First token, s", "Peak, MB", "Prefill, tokens/s", "Decode, tokens/s"),
    *("Weights, MB", "Of bandwidth", "A token, ms", "At {context}, ms", "Greedy tokens", "Error"),
)


class OnnxDecoder:
    """Stepwell or ONNX Runtime, through the same calls."""

    def __init__(self, engine: str, path: Path, example: Feeds, threads: int) -> None:
        module = importlib.import_module(engine)
        options = module.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self.session, self.example = module.InferenceSession(str(path), options), example
        self.names = [each.name for each in self.session.get_outputs()]

    def reset(self) -> None:
        self.feeds, self.length = dict(self.example), 0

    def read(self, tokens: list[int]) -> np.ndarray:
        """The logits of the next token."""
        start, self.length = self.length, self.length + len(tokens)
        self.feeds["input_ids"] = np.array([tokens])
        self.feeds["attention_mask"] = np.ones((1, self.length), np.int64)
        if "position_ids" in self.feeds:
            self.feeds["position_ids"] = np.arange(start, self.length)[np.newaxis]
        outputs = dict(zip(self.names, self.session.run(None, self.feeds), strict=True))
        logits = outputs.pop("logits")
        self.feeds |= {name.replace("present", "past_key_values"): a for name, a in outputs.items()}
        return logits[0, -1].astype(np.float32)

    def weight_bytes(self) -> int | None:
        """ONNX Runtime does not tell."""
        model = getattr(self.session, "model", None)
        return model and model.usual._manifest.weights_size


class GgufDecoder:
    """With llama.cpp's defaults: a float16 cache, and logits for a prompt's last token alone."""

    def __init__(self, path: Path, context: int, threads: int) -> None:
        import llama_cpp

        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
        self.library = llama_cpp
        self.model = llama_cpp.Llama(str(path), n_ctx=context, verbose=False, **options)

    def reset(self) -> None:
        self.model.reset()

    def read(self, tokens: list[int]) -> np.ndarray:
        self.model.eval(tokens)
        logits = self.library.llama_get_logits_ith(self.model.ctx, -1)
        return np.ctypeslib.as_array(logits, (self.model.n_vocab(),)).copy()

    def weight_bytes(self) -> int:
        return self.library.llama_model_size(self.model.model)


Decoder = OnnxDecoder | GgufDecoder


@dataclass
class Figures:
    """Times are in seconds."""

    first_token: float
    peak: int
    prefill: float
    step: float
    late_step: float
    weights: int | None
    greedy: list[int]
    logits: np.ndarray


def timed(decoder: Decoder, tokens: list[int]) -> tuple[float, np.ndarray]:
    started = time.perf_counter()
    logits = decoder.read(tokens)
    return time.perf_counter() - started, logits


def greedy(decoder: Decoder, logits: np.ndarray, count: int) -> tuple[list[int], float]:
    """The tokens that follow, and the median time of one."""
    tokens, times = [], []
    for _ in range(count):
        tokens.append(int(logits.argmax()))
        seconds, logits = timed(decoder, tokens[-1:])
        times.append(seconds)
    return tokens, statistics.median(times)


def forced_logits(decoder: Decoder, prompt: list[int]) -> np.ndarray:
    """After the prompt, and after each of its tokens again, so that all engines read the same."""
    decoder.reset()
    return np.stack([decoder.read(tokens) for tokens in (prompt, *([each] for each in prompt))])


def measure(
    engine: str, path: Path, example: Feeds, threads: int, context: int, cache: str
) -> Figures:
    os.environ["STEPWELL_CACHE_DIR"] = cache
    prompt, started = example["input_ids"][0].tolist(), time.perf_counter()
    if engine == "llama.cpp":
        decoder: Decoder = GgufDecoder(path, context + PREFILL_TOKENS, threads)
    else:
        decoder = OnnxDecoder(engine, path, example, threads)
    decoder.reset()
    logits = decoder.read(prompt)
    first_token = time.perf_counter() - started
    tokens, step = greedy(decoder, logits, GREEDY_TOKENS)
    peak, text, prefills = peak_bytes(), np.resize(prompt, context).tolist(), []
    for _ in range(5):
        decoder.reset()
        prefills.append(timed(decoder, np.resize(prompt, PREFILL_TOKENS).tolist())[0])
    decoder.reset()
    for start in range(0, context, PREFILL_TOKENS):
        logits = decoder.read(text[start : start + PREFILL_TOKENS])
    times = statistics.median(prefills), step, greedy(decoder, logits, TIMED_STEPS)[1]
    forced = forced_logits(decoder, prompt)
    return Figures(first_token, peak, *times, decoder.weight_bytes(), tokens, forced)


def exact(path: Path, example: Feeds) -> tuple[np.ndarray, int]:
    """The logits with no rounded activations, and the bytes of the model's matrices in its file."""
    import onnx

    model = onnx.load(path)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    read = {name for node in model.graph.node if node.op_type != "Gather" for name in node.input}
    size = sum(len(each.raw_data) for each in model.graph.initializer if each.name in read)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, copy := Path(folder, "exact.onnx"), save_as_external_data=True)
        decoder = OnnxDecoder("onnxruntime", copy, example, 1)
        return forced_logits(decoder, example["input_ids"][0].tolist()), size


def read_bandwidth(threads: int) -> float:
    """Bytes a second: the best of a scan, and of a product that reads several rows at once."""
    parts = np.ones((threads, BANDWIDTH_BYTES // threads >> 14, 4096), np.float32)
    readers, times = (lambda part: part.view(np.int32).max(), lambda part: part @ part[0]), []
    with ThreadPoolExecutor(threads) as pool:
        for reader in readers * 5:
            started = time.perf_counter()
            list(pool.map(reader, parts))
            times.append(time.perf_counter() - started)
    return parts.nbytes / min(times)


def cells(own: Figures, rival: Figures, truth: np.ndarray | None, bandwidth: float) -> list[str]:
    same = np.equal(own.greedy, rival.greedy).cumprod().sum()
    error = None if truth is None else np.linalg.norm(own.logits - truth) / np.linalg.norm(truth)
    return [
        *(f"{own.first_token:.2f}", f"{own.peak / 1e6:.0f}"),
        *(f"{PREFILL_TOKENS / own.prefill:.0f}", f"{1 / own.step:.1f}"),
        *(f"{own.weights / 1e6:.0f}", f"{own.weights / own.step / bandwidth:.0%}"),
        *(f"{own.step * 1e3:.2f}", f"{own.late_step * 1e3:.2f}"),
        *(f"{same} of {GREEDY_TOKENS}", "" if error is None else f"{error:.1e}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="the same model's files")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--context", type=int, default=2000, help="tokens before the late steps")
    parser.add_argument("--prompt", type=int, nargs="+", help="token ids, in place of the file's")
    options = parser.parse_args()

    example = read_feeds(options.model)
    if options.prompt:
        example["input_ids"] = np.array([options.prompt])
    truth, file_bytes = in_own_process(exact, options.model, example)
    bandwidths = {n: in_own_process(read_bandwidth, n) for n in options.threads}
    contenders = [
        ("ONNX Runtime", "onnxruntime", options.model),
        ("Stepwell, empty cache", "stepwell", options.model),
        ("Stepwell, warm cache", "stepwell", options.model),
        *((f"llama.cpp, {path.stem}", "llama.cpp", path) for path in options.gguf),
    ]
    print(f"| {' | '.join(COLUMNS).format(context=options.context)} |")
    print("|---" + "|--:" * (len(COLUMNS) - 1) + "|")
    for threads, bandwidth in bandwidths.items():
        with tempfile.TemporaryDirectory() as cache:
            rival = None
            for label, engine, path in contenders:
                own = in_own_process(
                    measure, engine, path, example, threads, options.context, cache
                )
                own.weights, rival = own.weights or file_bytes, rival or own
                row = cells(own, rival, truth if path == options.model else None, bandwidth)
                print(f"| {label} | {threads} | {' | '.join(row)} |", flush=True)
    listed = ", ".join(f"{each / 1e9:.1f} GB/s on {n}" for n, each in bandwidths.items())
    print(f"\nThreads read memory at {listed}.")
    print("Greedy tokens: those before the first that differs from ONNX Runtime's.")
    print("Error: the logits' distance from the exactly dequantised model's, over their norm.")


if __name__ == "__main__":
    main()
