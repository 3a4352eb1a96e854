"""The tokenizer included in a whole-model export."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ...runtime.text.chat import ASSISTANT, END_OF_THOUGHT, USER

FILE_NAME = "tokenizer.json"


def build_byte_tokenizer() -> bytes:
    """Return the presets' serialized tokenizer: BOS (id 0), EOS (id 1), the chat markers, then one token per byte."""
    special_tokens = ["<begin>", "<end>", USER, ASSISTANT, END_OF_THOUGHT]
    tokens = [*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer.to_str().encode()
