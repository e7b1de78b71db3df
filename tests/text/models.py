"""Real tokenizers, with transformers as their oracle, and small made-up ones."""

import functools
import json

import pytest

GPT2 = "openai-community/gpt2"
ROBERTA = "FacebookAI/roberta-base"
T5 = "google-t5/t5-small"
XLMR = "FacebookAI/xlm-roberta-base"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
WHISPER = "openai/whisper-tiny"
CLASSES = {
    GPT2: "GPT2",
    ROBERTA: "Roberta",
    T5: "T5",
    XLMR: "XLMRoberta",
    SMOL: "GPT2",
    BERT: "Bert",
    WHISPER: "Whisper",
}


def downloaded(name):
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(name, "tokenizer.json")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{name} cannot be downloaded")


@functools.cache
def oracle(name):
    import transformers

    downloaded(name)
    return getattr(transformers, f"{CLASSES[name]}Tokenizer").from_pretrained(name)


def added(id, content, special=True, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, "special": special, **plain, **flags}


def model_folder(folder, model, added_tokens, config=None, **parts):
    folder.mkdir()
    described = {"version": "1.0", "added_tokens": added_tokens, "model": model}
    (folder / "tokenizer.json").write_text(
        json.dumps({"pre_tokenizer": {"type": "WhitespaceSplit"}, **described, **parts})
    )
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def numbered(*tokens):
    return {token: id for id, token in enumerate(tokens)}


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()
