"""Write toy_dataset/: dialogues with invented names, synthesized with three Piper voices.

    pip install ".[toy]"
    python scripts/make_toy_dataset.py --output_dir toy_dataset

The seed determines the transcripts. The audio differs slightly between runs, because Piper samples unseeded noise.
"""

import argparse
import json
import random
from pathlib import Path

import av
import numpy as np
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice

SAMPLE_RATE = 24_000
VOICES = [
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "en/en_US/john/medium/en_US-john-medium.onnx",
    "en/en_GB/cori/high/en_GB-cori-high.onnx",
]
NAMES = {
    "person": ["Tavriel", "Oskavo", "Ysolda", "Nuvelle"],
    "place": ["Marrowgate", "Fenwyck", "Brynmoor", "Ashkelden"],
    "product": ["Quillon", "Zyntrax", "Corvexa", "Halcyra"],
}
# The held-out dialogues have the same names in other sentences.
SENTENCES = {
    "train": [
        "Has {person} seen the new {product} pump?",
        "We sent two crates of {product} to {place}.",
        "The depot in {place} opens at seven.",
        "Ask {person} to ring the {place} office.",
        "I think {product} costs less than it did in spring.",
        "{person} wants the {product} report by Monday.",
        "Nobody at {place} has tried {product} yet.",
        "That was the day {person} drove to {place}.",
        "Please put {product} at the top of the list.",
        "Why did {place} cancel the order?",
        "{product} failed twice, so {person} stopped the line.",
        "Good, then I will tell {person} tonight.",
        "Our team in {place} prefers the old {product} filter.",
        "Could {person} bring a spare {product} cable?",
        "The road to {place} is closed again.",
        "{place} needs more staff, according to {person}.",
        "Let us compare {product} with last year's model.",
        "Thank you, {person}, that helps a lot.",
        "Is the {product} manual still in {place}?",
        "Yes, and the rest can wait until next week.",
    ],
    "test": [
        "Did {person} approve the {product} budget?",
        "The first {product} trucks reach {place} tomorrow.",
        "I met {person} outside the {place} station.",
        "Customers in {place} keep asking about {product}.",
        "{person} says the {product} sensor runs too hot.",
        "Then we should move the meeting to {place}.",
        "Only {person} knows how {product} was tested.",
        "Send the invoice for {product} straight to {place}.",
    ],
}
# The turn count of each dialogue. Twelve turns exceed Whisper's window of 30 s.
TURN_COUNTS = {"train": [2, 3, 3, 4] * 10 + [12, 12], "test": [2, 3, 3, 4] * 3 + [12]}
DISTRACTOR_COUNT = 2


def synthesize_speech(voice, text):
    samples = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)])
    return 0.5 * soxr.resample(samples, voice.config.sample_rate, SAMPLE_RATE)


def generate_dialogue(sentences, turn_count, voices, rng):
    """Return the waveform and the label of a dialogue with `turn_count` turns, sampled from `sentences`."""
    speaker_voices = rng.sample(voices, 2 if turn_count < 4 else 3)
    chunks = []
    segments = []
    for turn in range(turn_count):
        speaker = turn % len(speaker_voices)
        text = rng.choice(sentences).format(**{category: rng.choice(names) for category, names in NAMES.items()})
        chunks.append(np.zeros(round(rng.uniform(0.2, 0.6) * SAMPLE_RATE), np.float32))
        start_index = sum(map(len, chunks))
        chunks.append(synthesize_speech(speaker_voices[speaker], text))
        start_s = round(start_index / SAMPLE_RATE, 2)
        end_s = round((start_index + len(chunks[-1])) / SAMPLE_RATE, 2)
        segments.append({"speaker": speaker, "start": start_s, "end": end_s, "text": text})
    samples = np.concatenate([*chunks, np.zeros(SAMPLE_RATE // 4, np.float32)])
    label = {
        "audio_duration": round(len(samples) / SAMPLE_RATE, 2),
        "segments": segments,
        "customized_context": sample_context(segments, rng),
    }
    return samples, label


def sample_context(segments, rng):
    """Return a shuffled hotword list with the names that occur in `segments`, and some distractors."""
    all_names = [name for names in NAMES.values() for name in names]
    reference_names = [name for name in all_names if any(name in segment["text"] for segment in segments)]
    unused_names = [name for name in all_names if name not in reference_names]
    context = reference_names + rng.sample(unused_names, min(DISTRACTOR_COUNT, len(unused_names)))
    rng.shuffle(context)
    return context


def write_opus(path, samples):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libopus", rate=SAMPLE_RATE, layout="mono", bit_rate=24_000)
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.rate = SAMPLE_RATE
        container.mux(stream.encode(frame) + stream.encode(None))


def load_voice(filename):
    model_path = hf_hub_download("rhasspy/piper-voices", filename)
    config_path = hf_hub_download("rhasspy/piper-voices", f"{filename}.json")
    return PiperVoice.load(model_path, config_path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    voices = [load_voice(filename) for filename in VOICES]
    for split, turn_counts in TURN_COUNTS.items():
        split_directory = arguments.output_dir / split
        split_directory.mkdir(parents=True, exist_ok=True)
        for index, turn_count in enumerate(turn_counts):
            samples, label = generate_dialogue(SENTENCES[split], turn_count, voices, rng)
            audio_path = split_directory / f"{index:02d}.opus"
            write_opus(audio_path, samples)
            label = {"audio_path": audio_path.name, "synthetic": True, **label}
            audio_path.with_suffix(".json").write_text(json.dumps(label, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
