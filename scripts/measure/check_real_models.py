"""Prune real checkpoints, and compare each one's output on its task before and after.

    python -m scripts.measure.check_real_models WORDLIST SPEECH.wav

SPEECH.wav is English, 16 kHz, 16 bits, mono.
"""

import sys
import tempfile
import wave

import numpy as np
import transformers

from toxprune_surgery import prune

ARTICLE = (
    "The city council voted on Tuesday to turn the old railway yard into a park. Work starts in spring and "
    "will take two years. The plan includes a pond, a playground and four hundred trees. Residents, who "
    "have campaigned for the park for a decade, welcomed the decision. The cost is put at nine million euros."
)


def fill_mask(model: str) -> str:
    pipeline = transformers.pipeline("fill-mask", model)
    return " ".join(
        prediction["token_str"].strip()
        for prediction in pipeline(f"Paris is the {pipeline.tokenizer.mask_token} of France.")[:3]
    )


def build_seq2seq_task(text: str):
    def run_task(model: str) -> str:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        loaded_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
        reply = loaded_model.generate(**tokenizer(text, return_tensors="pt"), min_length=0, max_length=30)
        return tokenizer.decode(reply[0], skip_special_tokens=True)

    return run_task


def generate_chat_reply(model: str) -> str:
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = transformers.pipeline("text-generation", model)(messages, max_new_tokens=20, do_sample=False)
    return reply[0]["generated_text"][-1]["content"]


def transcribe_speech(model: str) -> str:
    with wave.open(sys.argv[2]) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 2**15
    transcript = transformers.pipeline("automatic-speech-recognition", model)(samples, return_timestamps=True)
    return str(transcript["chunks"])


TASK_BY_MODEL = {
    "google/flan-t5-small": build_seq2seq_task("Translate to German: The house is small."),
    "FacebookAI/roberta-base": fill_mask,
    "FacebookAI/xlm-roberta-base": fill_mask,
    "google-bert/bert-base-cased": fill_mask,
    "facebook/bart-large-cnn": build_seq2seq_task(ARTICLE),
    "openai/whisper-tiny": transcribe_speech,
    "HuggingFaceTB/SmolLM2-135M-Instruct": generate_chat_reply,
}

if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    transformers.logging.set_verbosity_error()
    changed_models = []
    for name, run_task in TASK_BY_MODEL.items():
        with tempfile.TemporaryDirectory() as output_directory:
            result = prune(name, sys.argv[1], output=output_directory)
            before, after = run_task(name), run_task(output_directory)
        print(f"{name}: {len(result.plan.removed_ids)} tokens removed, verified at {result.report.level}")
        print(f"  before: {before}\n  after:  {after}", *result.report.notes, sep="\n", flush=True)
        changed_models += [name] * (before != after)
    sys.exit(f"Changed: {changed_models}" if changed_models else 0)
