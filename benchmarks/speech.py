"""Whisper from a file to its text, against faster-whisper and GenAI, all greedy and at INT8.

pip install faster-whisper jiwer
ct2-transformers-converter --model openai/whisper-small --quantization int8 \
    --copy_files tokenizer.json --output_dir whisper-ct2
python benchmarks/speech.py whisper --faster-whisper whisper-ct2
"""

import argparse
import functools
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jiwer
import openvino_genai
import soundfile
from common import in_turns
from faster_whisper import BatchedInferencePipeline, WhisperModel
from transformers import WhisperTokenizer

from intel_spec import SpeculativeModelForSpeechSeq2Seq
from intel_spec.audio.files import read_audio
from intel_spec.audio.options import TranscribeOptions
from intel_spec.hardware.cpu import default_threads
from intel_spec.modeling.transcriber import Transcriber

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.voices import RATE, STORY, conversation

Mode = Callable[[Path], str]
BATCH = 4
PAUSES = (0.3, 0.5, 0.3, 0.8, 0.4, 0.3, 0.6, 4.0)  # seconds after each sentence, in turn


def write_speech(file: Path, seconds: float) -> str:
    """Gives what is said. No window of half a minute holds a sentence twice."""
    voices = itertools.cycle([0, 0, 1, 1, 1, 2, 2])
    lines = list(zip(voices, STORY * round(1 + seconds / 100), strict=False))
    samples, ends = conversation(lines, PAUSES)
    count = int(ends.searchsorted(seconds)) + 1
    soundfile.write(file, samples[: round(ends[count - 1] * RATE)], RATE)
    return " ".join(text for _, text in lines[:count])


def our_modes(bundle: Path) -> dict[str, Mode]:
    transcriber = Transcriber(SpeculativeModelForSpeechSeq2Seq.from_pretrained(bundle))

    def run(file: Path, speculate: bool = True, **options: int) -> str:
        recording, wanted = read_audio(file, RATE), TranscribeOptions("en", **options)
        return transcriber.transcribe(recording, wanted, speculate=speculate).text

    return {
        "intel-spec": run,
        "intel-spec, keeping silence": functools.partial(run, keep_silence=True),
        "intel-spec, plain": functools.partial(run, speculate=False),
        "intel-spec, batched": functools.partial(run, batch_size=BATCH),
    }


def faster_whisper_modes(folder: str) -> dict[str, Mode]:
    model = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=default_threads())
    greedy = {"language": "en", "beam_size": 1, "temperature": 0}

    def run(transcribe: Callable[..., tuple], file: Path, **options: object) -> str:
        return "".join(each.text for each in transcribe(str(file), **greedy, **options)[0])

    alone = functools.partial(run, model.transcribe, condition_on_previous_text=False)
    batched = functools.partial(run, BatchedInferencePipeline(model).transcribe, batch_size=BATCH)
    return {
        "faster-whisper": functools.partial(alone, vad_filter=True),
        "faster-whisper, keeping silence": alone,
        "faster-whisper, batched": batched,
    }


def genai_mode(bundle: Path) -> Mode:
    pipeline = openvino_genai.WhisperPipeline(bundle, "CPU")
    options = {"language": "<|en|>", "task": "transcribe", "return_timestamps": True}
    return lambda file: pipeline.generate(read_audio(file, RATE)[:], **options).texts[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--faster-whisper", metavar="FOLDER", help="the same model, converted")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    modes = our_modes(arguments.bundle) | {"GenAI, keeping silence": genai_mode(arguments.bundle)}
    if arguments.faster_whisper:
        modes |= faster_whisper_modes(arguments.faster_whisper)
    normalize = WhisperTokenizer.from_pretrained(arguments.bundle).normalize
    seconds, errors = {name: list[float]() for name in modes}, {}
    with tempfile.TemporaryDirectory() as folder:
        write_speech(short := Path(folder, "short.wav"), 3)
        said = normalize(write_speech(file := Path(folder, "long.wav"), arguments.seconds))
        for mode in modes.values():
            mode(short)
        for turn in range(arguments.repeats):
            for name, mode in in_turns(modes, turn):
                started = time.perf_counter()
                heard = mode(file)
                seconds[name].append(time.perf_counter() - started)
                errors[name] = jiwer.wer(said, normalize(heard))
    print(f"{len(said.split())} words")
    for name, times in seconds.items():
        each = ", ".join(f"{time:.1f}" for time in times)
        print(
            f"{name}: {statistics.mean(times):.1f} s ({each}), word error rate {errors[name]:.2%}"
        )


if __name__ == "__main__":
    main()
