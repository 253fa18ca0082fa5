"""Writes Llama-3-8B's folder, without weights. Its tokenizer needs a licence, so GPT-2's gets its special tokens."""

import base64
import json
import shutil
import sys
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n"
    "{{ turn.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def main(folder: Path) -> None:
    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")
    ranks = sorted(gpt2.get_vocab().items(), key=lambda each: each[1])[:-1]
    special = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=gpt2.backend_tokenizer, **special)
    tokenizer.add_tokens(["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    settings = special | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"model_input_names": ["input_ids", "attention_mask"]}  # type: ignore[dict-item]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    shutil.copy(Path(__file__).parents[2] / "examples/configs/llama3-8b.json", folder / "config.json")
    # The same vocabulary as tiktoken reads it, for torchtune.
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    lines = (f"{base64.b64encode(bytes(byte_of[each] for each in word)).decode()} {rank}\n" for word, rank in ranks)
    (folder / "original").mkdir(exist_ok=True)
    (folder / "original/tokenizer.model").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
