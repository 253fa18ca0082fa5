"""Each framework's example of LoRA. Where its wheel lacks the example's file, the settings are given as options."""

from typing import NamedTuple


class Example(NamedTuple):
    packages: str
    modules: str
    """What its command imports."""
    line: str


EXAMPLES = {
    "unsloth": Example(
        "unsloth==2026.10.*",
        "unsloth, trl.trainer.sft_trainer",
        "--gpu t4 --fake rows=text:count=1000,tokens=300 unsloth_sft.py",
    ),
    "axolotl": Example(
        "axolotl==0.21.*",
        "axolotl.cli.main, axolotl.cli.train",
        "--gpu a100-80gb --fake aaditya/alpaca_subset_1=instructions:count=1000,tokens=200 axolotl train qlora.yml",
    ),
    "llamafactory": Example(
        "llamafactory==0.9.5",
        "llamafactory.train.tuner",
        """--gpu a100-80gb --fake data/rows.jsonl=instructions:count=1090,tokens=256 llamafactory-cli train
        --model_name_or_path Llama-3-8B --stage sft --do_train --finetuning_type lora --lora_target all --dataset rows
        --template llama3 --cutoff_len 2048 --per_device_train_batch_size 1 --gradient_accumulation_steps 8
        --num_train_epochs 3 --bf16 --logging_steps 10 --report_to none --output_dir saves""",
    ),
    "swift": Example(
        "ms-swift==4.6.*",
        "swift.pipelines.train.sft",
        """--gpu a100-80gb --fake rows.jsonl=chat:count=1100,tokens=256 swift sft --model Llama-3-8B --model_type llama
        --template llama3 --check_model false --tuner_type lora --dataset rows.jsonl --torch_dtype bfloat16
        --num_train_epochs 1 --per_device_train_batch_size 1 --target_modules all-linear
        --gradient_accumulation_steps 16 --save_steps 50 --logging_steps 5 --max_length 2048 --output_dir output""",
    ),
    "litgpt": Example(
        "litgpt[extra]==0.5.13",
        "litgpt.__main__, datasets",
        """--gpu a10g --fake Llama-3-8B=weights --fake mhenrichsen/alpaca_2k_test=instructions:count=2000,tokens=600
        litgpt finetune_lora Llama-3-8B --precision bf16-true --lora_r 32 --data Alpaca2k --train.global_batch_size 8
        --train.micro_batch_size 1 --train.epochs 2 --train.max_seq_length 512 --train.save_interval 200""",
    ),
    "torchtune": Example(
        "torchtune==0.6.1 torchao==0.14.*",
        "torchtune._cli.tune",
        """--gpu a100-80gb --fake Llama-3-8B=weights --fake yahma/alpaca-cleaned=instructions:count=2000,tokens=256
        tune run lora_finetune_single_device --config llama3_1/8B_lora_single_device
        tokenizer.path=Llama-3-8B/original/tokenizer.model checkpointer.checkpoint_dir=Llama-3-8B""",
    ),
}

FILES = {
    "data/dataset_info.json": '{"rows": {"file_name": "rows.jsonl"}}',
    "Llama-3-8B/model_config.yaml": """{name: Llama-3.1-8B, block_size: 131072, vocab_size: 128000,
padded_vocab_size: 128256, n_layer: 32, n_head: 32, n_embd: 4096, n_query_groups: 8, intermediate_size: 14336,
rotary_percentage: 1.0, parallel_residual: false, bias: false, norm_class_name: RMSNorm, mlp_class_name: LLaMAMLP}
""",
    "qlora.yml": """{base_model: Llama-3-8B, load_in_4bit: true, adapter: qlora, lora_r: 32, lora_alpha: 16,
lora_dropout: 0.05, lora_target_linear: true, datasets: [{path: aaditya/alpaca_subset_1, type: alpaca}],
sequence_len: 4096, sample_packing: true, micro_batch_size: 2, gradient_accumulation_steps: 4, num_epochs: 4,
optimizer: paged_adamw_32bit, learning_rate: 0.0002, bf16: auto, gradient_checkpointing: true, logging_steps: 1,
attn_implementation: flash_attention_2, saves_per_epoch: 1, special_tokens: {pad_token: "<|end_of_text|>"}}
""",
    "unsloth_sft.py": """from unsloth import FastLanguageModel
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

model, tokenizer = FastLanguageModel.from_pretrained("Llama-3-8B", max_seq_length=2048, load_in_4bit=True)
model = FastLanguageModel.get_peft_model(model, r=16, use_gradient_checkpointing="unsloth")
settings = SFTConfig("out", per_device_train_batch_size=2, gradient_accumulation_steps=4, max_steps=60,
                     optim="adamw_8bit", logging_steps=1, report_to="none")
SFTTrainer(model, processing_class=tokenizer, train_dataset=load_dataset("rows", split="train"), args=settings).train()
""",
}
