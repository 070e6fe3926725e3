"""Transcribe an audio file with Whisper, compiled by Stepwell, half a minute at a time.

The model and its tokenizer come from huggingface.co. Install the extra `examples` first.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly, stft
from tokenizers import CompiledTokenizer, Tokenizer

import stepwell

REPOSITORY = "Xenova/whisper-tiny"
FILES = "tokenizer.json", "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"
RATE, WINDOW, HOP, BANDS, FRAMES, MOST_TOKENS = 16_000, 400, 160, 80, 3000, 440


def mel_filters() -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz, corners = (
        np.fft.rfftfreq(WINDOW, 1 / RATE),
        zip(edges, edges[1:], edges[2:], strict=False),
    )
    return np.array([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])


def spectrogram(samples: np.ndarray) -> np.ndarray:
    padded = np.pad(samples, (0, FRAMES * HOP - samples.size))
    spectra = stft(padded, nperseg=WINDOW, noverlap=WINDOW - HOP, boundary="even")[2] * WINDOW / 2
    levels = np.log10(np.maximum(mel_filters() @ np.abs(spectra[:, :FRAMES]) ** 2, 1e-10))
    return (np.maximum(levels, levels.max() - 8)[np.newaxis] / 4 + 1).astype(np.float32)


class Decoder:
    """Its first call also computes the keys and values of the sound, which later ones are fed."""

    def __init__(self, model: stepwell.Model, sound: np.ndarray) -> None:
        self.model = model
        self.feeds = {"encoder_hidden_states": sound, "use_cache_branch": np.array([False])}
        for spec in model.inputs:
            if spec.name.startswith("past_key_values"):
                self.feeds[spec.name] = np.zeros((1, spec.shape[1], 0, spec.shape[3]), spec.dtype)

    def read(self, token: int) -> np.ndarray:
        """The score of each token that may follow."""
        outputs = self.model.run(self.feeds | {"input_ids": np.array([[token]])})
        for name, array in outputs.items():
            if name.startswith("present") and array.size:
                self.feeds[name.replace("present", "past_key_values")] = array
        self.feeds["use_cache_branch"] = np.array([True])
        return outputs["logits"][0, -1]


def words(decoder: Decoder, tokenizer: CompiledTokenizer) -> Iterator[int]:
    """Special tokens follow the end's. Those between the start's and the tasks' name languages."""
    names = "endoftext", "startoftranscript", "translate", "transcribe", "notimestamps"
    end, start, translate, transcribe, token = (tokenizer.token_to_id(f"<|{n}|>") for n in names)
    language = start + 1 + decoder.read(start)[start + 1 : translate].argmax()
    decoder.read(language)
    decoder.read(transcribe)
    for _ in range(MOST_TOKENS):
        if (token := int(decoder.read(token)[: end + 1].argmax())) == end:
            return
        yield token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio", help="a WAV, FLAC, Ogg or MP3 file")
    try:
        with open(parser.parse_args().audio, "rb") as file:
            channels, rate = soundfile.read(file, always_2d=True)
        vocabulary, *paths = (hf_hub_download(REPOSITORY, name) for name in FILES)
    except (OSError, soundfile.SoundFileError) as error:
        parser.exit(2, f"cannot get the audio or the model: {error}\n")

    samples, tokenizer = (
        resample_poly(channels.mean(1), RATE, rate),
        Tokenizer.from_file(vocabulary).compile(),
    )
    encoder, decoder = map(stepwell.compile, paths)
    for start in range(0, samples.size, FRAMES * HOP):
        features = spectrogram(samples[start : start + FRAMES * HOP])
        sound = encoder.run({"input_features": features})["last_hidden_state"]
        print(tokenizer.decode(list(words(Decoder(decoder, sound), tokenizer))).strip(), flush=True)


if __name__ == "__main__":
    main()
