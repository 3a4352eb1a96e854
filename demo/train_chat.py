"""Add DeepSeek's chat markers to the model that train.py saved, and fine-tune it to answer a verse with the next."""

import random
import sys
from pathlib import Path

import deepseek_recipe as recipe
import torch
from tokenizers import AddedToken, Tokenizer
from train import (
    BATCH_SIZE,
    CONTEXT_LENGTH,
    DEMO_DIRECTORY,
    SPECIAL_TOKENS,
    read_verses,
    run_training,
    sample_windows,
    save_model,
)
from transformers import DeepseekV4ForCausalLM

MARKER_NAMES = ("User", "Assistant", "ThinkingStart", "ThinkingEnd", "Dsml")
VOCAB_SIZE = 528  # the next multiple of 16, which the int8 kernels need
STEP_COUNT, LEARNING_RATE = 600, 1e-3
IGNORED_LABEL = -100


def main(verses_path):
    torch.manual_seed(0)
    verses, rng = read_verses(verses_path)[0], random.Random(0)
    tokenizer = Tokenizer.from_file(str(DEMO_DIRECTORY / "model" / "tokenizer.json"))
    markers = [getattr(recipe.SpecialToken, name).default_str() for name in MARKER_NAMES]
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    model = DeepseekV4ForCausalLM.from_pretrained(
        DEMO_DIRECTORY / "model", dtype=torch.float32, attn_implementation="eager"
    )
    extend_vocabulary(model)
    text_ids = torch.tensor(tokenizer.encode("".join(verses)).ids)

    def sample_batch():
        """Half of the rows are plain text, so that the model can still continue it."""
        chats = [sample_chat_ids(verses, tokenizer, rng) for _ in range(BATCH_SIZE // 2)]
        labels, windows = [mask_prompts(chat, tokenizer) for chat in chats], sample_windows(text_ids, BATCH_SIZE // 2)
        return [torch.cat([torch.tensor(rows), windows]) for rows in (chats, labels)]

    run_training(model, sample_batch, STEP_COUNT, LEARNING_RATE)
    save_model(model, tokenizer)


def extend_vocabulary(model):
    router = model.model.layers[0].mlp.gate
    new_count = VOCAB_SIZE - len(router.tid2eid)
    new_experts = torch.rand(new_count, router.num_experts).topk(router.top_k).indices
    router.tid2eid = torch.cat([router.tid2eid, new_experts])
    model.resize_token_embeddings(VOCAB_SIZE)


def sample_chat_ids(verses, tokenizer, rng):
    """Return conversations of one to three turns. In thinking mode, the last reply's reasoning is one more verse."""
    special_tokens = recipe.SpecialTokens(bos=SPECIAL_TOKENS[0], eos=SPECIAL_TOKENS[1])
    encoding, token_ids = recipe.DeepseekV4Encoding().with_special_tokens(special_tokens), []
    while len(token_ids) < CONTEXT_LENGTH:
        lines = (line.strip() for line in verses[rng.randrange(len(verses) - 8) :][:8])
        messages, is_thinking = [], rng.random() < 0.5
        for _ in range(rng.choice([1, 1, 2, 3])):
            messages.append(recipe.UserMessage(" ".join(next(lines).split()[: rng.randint(1, 16)])))
            messages.append(recipe.AssistantMessage(next(lines)))
        conversation = recipe.Conversation(messages[:-1], thinking_mode=is_thinking, reasoning_effort="low")
        reply = (
            messages[-1].content + (special_tokens.token(recipe.SpecialToken.ThinkingEnd) + next(lines)) * is_thinking
        )
        token_ids += tokenizer.encode(encoding.render_conversation(conversation).prompt + reply + SPECIAL_TOKENS[1]).ids
    return token_ids[:CONTEXT_LENGTH]


def mask_prompts(token_ids, tokenizer):
    """Return labels for only the replies, each of which begins two tokens after the assistant's marker."""
    assistant_id = tokenizer.token_to_id(recipe.SpecialToken.Assistant.default_str())
    labels, reply_start = [], len(token_ids)
    for index, token_id in enumerate(token_ids):
        labels.append(token_id if index >= reply_start else IGNORED_LABEL)
        if token_id == assistant_id:
            reply_start = index + 2
        elif token_id == tokenizer.token_to_id(SPECIAL_TOKENS[1]):
            reply_start = len(token_ids)
    return labels


if __name__ == "__main__":
    main(Path(sys.argv[1]))
