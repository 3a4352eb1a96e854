"""Runs llama.cpp through llama_decode, so that no sampling or logit copy is timed."""

import ctypes
import weakref

import gguf
import llama_cpp
import numpy as np

MAX_BATCH_TOKENS = 512


def load_llama_model(path, thread_count, **options):
    """Its contexts share its weights, which llama.cpp repacks for the CPU."""
    return llama_cpp.Llama(
        str(path), n_threads=thread_count, n_threads_batch=thread_count, swa_full=False, verbose=False, **options
    )


class LlamaContext:
    """Each of the `sequence_count` sequences has its own cache, and all are at the same position."""

    def __init__(self, model, capacity, flash_attention, cache_type, sequence_count=1):
        parameters = llama_cpp.llama_context_params.from_buffer_copy(model.context_params)
        parameters.n_ctx, parameters.n_seq_max = capacity * sequence_count, sequence_count
        parameters.type_k = parameters.type_v = gguf.GGMLQuantizationType[cache_type.upper()].value
        parameters.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash_attention else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._model, self._sequence_count, self._rng = model, sequence_count, np.random.default_rng(0)
        self._context = llama_cpp.llama_init_from_model(model.model, parameters)
        self._batch = llama_cpp.llama_batch_init(max(MAX_BATCH_TOKENS, parameters.n_batch), 0, 1)
        weakref.finalize(self, llama_cpp.llama_free, self._context)

    def run(self, x):
        """Run random tokens, as many as the first two axes of `x` have."""
        self.decode(self._rng.integers(self._model.n_vocab(), size=x.shape[:2]))

    def decode(self, token_ids, all_logits=False):
        batch, start = self._batch, self.get_position()
        batch.n_tokens = token_ids.size
        for index, ((sequence, offset), token_id) in enumerate(np.ndenumerate(token_ids)):
            batch.token[index], batch.pos[index], batch.n_seq_id[index] = int(token_id), start + offset, 1
            batch.seq_id[index][0], batch.logits[index] = sequence, all_logits or offset == token_ids.shape[1] - 1
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed for token_ids of shape {token_ids.shape}")
        llama_cpp.llama_synchronize(self._context)

    def compute_logits(self, token_ids):
        """Return every token's logits, for one sequence from an empty state."""
        self.clear()
        self.decode(token_ids, all_logits=True)
        shape = (*token_ids.shape, self._model.n_vocab())
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape).copy()

    def fill_cache(self, context):
        """Advance the first sequence to position `context`, and return its state."""
        while self.get_position() < context:
            self.run(np.zeros((1, min(MAX_BATCH_TOKENS, context - self.get_position()))))
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self._context, 0))()
        llama_cpp.llama_state_seq_get_data(self._context, state, len(state), 0)
        return state

    def get_position(self):
        return llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(self._context), 0) + 1

    def restore(self, state):
        self.clear()
        for sequence in range(self._sequence_count):
            if not llama_cpp.llama_state_seq_set_data(self._context, state, len(state), sequence):
                raise RuntimeError(f"llama_state_seq_set_data failed for a state of {len(state)} bytes")

    def clear(self):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
