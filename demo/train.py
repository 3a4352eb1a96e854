"""Train the demo model, in about half an hour on one core. demo/README.md has the commands."""

import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM, get_cosine_schedule_with_warmup

DEMO_DIRECTORY = Path(__file__).parent
SPECIAL_TOKENS = ["<begin>", "<end>"]
HELD_OUT_BOOK = "Ruth"  # excluded from training, for measuring perplexity
STEP_COUNT, BATCH_SIZE, CONTEXT_LENGTH = 2400, 8, 320
BIAS_UPDATE_RATE = 0.002  # change in a router's bias per step, which penalizes the most loaded experts
CONFIG = {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "sliding_window": 32,
    "max_position_embeddings": CONTEXT_LENGTH,
    "num_attention_heads": 4,
    "head_dim": 80,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "index_n_heads": 4,
    "index_head_dim": 32,
    "index_topk": 16,
    "num_hash_layers": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}


def main(verses_path):
    verses, held_out_verses = read_verses(verses_path)
    (DEMO_DIRECTORY / "held-out.txt").write_text("".join(held_out_verses))
    tokenizer = train_tokenizer(text := "".join(verses))
    save_model(train_model(torch.tensor(tokenizer.encode(text).ids)), tokenizer)


def read_verses(verses_path):
    """Return the lines to train on, and those held out. Each line of the file is a reference (Ge1:1) and its verse."""
    lines = [line.split(" ", 1) for line in verses_path.read_text().splitlines()]
    return [
        [f"{text}\n" for reference, text in lines if reference.startswith(HELD_OUT_BOOK) == is_held_out]
        for is_held_out in (False, True)
    ]


def save_model(model, tokenizer):
    model.to(torch.bfloat16).save_pretrained(DEMO_DIRECTORY / "model")
    tokenizer.save(str(DEMO_DIRECTORY / "model" / "tokenizer.json"), pretty=False)


def train_tokenizer(text):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    byte_alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=CONFIG["vocab_size"], special_tokens=SPECIAL_TOKENS, initial_alphabet=byte_alphabet
    )
    tokenizer.train_from_iterator(text.splitlines(keepends=True), trainer)
    return tokenizer


def train_model(token_ids):
    """Train a model on `token_ids`. No gradient passes through top-k, so the indexer keeps its random weights."""
    torch.manual_seed(0)
    model = DeepseekV4ForCausalLM(DeepseekV4Config(**CONFIG, attn_implementation="eager"))
    hash_router = model.model.layers[0].mlp.gate
    hash_router.tid2eid.copy_(
        torch.rand(CONFIG["vocab_size"], CONFIG["n_routed_experts"]).topk(hash_router.top_k).indices
    )
    run_training(model, lambda: [sample_windows(token_ids, BATCH_SIZE)] * 2, STEP_COUNT, 4e-3)
    return model


def sample_windows(token_ids, row_count):
    return token_ids[torch.randint(len(token_ids) - CONTEXT_LENGTH, (row_count, 1)) + torch.arange(CONTEXT_LENGTH)]


def run_training(model, sample_batch, step_count, learning_rate):
    for layer in model.train().model.layers[CONFIG["num_hash_layers"] :]:
        layer.mlp.gate.register_forward_hook(update_router_bias)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.98), weight_decay=0.02)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 100, step_count)
    for step in range(step_count):
        token_ids, labels = sample_batch()
        loss = model(token_ids, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def update_router_bias(router, inputs, outputs):
    expert_load = outputs[-1].flatten().bincount(minlength=router.num_experts).float()
    router.e_score_correction_bias -= BIAS_UPDATE_RATE * (expert_load - expert_load.mean()).sign()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
