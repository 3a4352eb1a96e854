"""A prompt with its replies, and the position up to which its caller has read them."""

from ..text.tokenizer import Tokenizer
from .outputs import CompletionOutput, RequestOutput
from .sequence import Sequence


class Request:
    """Has one reader. With a `tokenizer`, that reader's thread decodes the text, so a step does not wait for it."""

    def __init__(self, sequences: list[Sequence], tokenizer: Tokenizer | None) -> None:
        self.sequences, self.prompt_token_ids = sequences, sequences[0].prompt_ids.tolist()
        self._readers = [_ReplyReader(index, sequence, tokenizer) for index, sequence in enumerate(sequences)]

    @property
    def is_finished(self) -> bool:
        return all(sequence.finish_reason for sequence in self.sequences)

    @property
    def is_exhausted(self) -> bool:
        """Whether `read_output` has returned the end of every reply."""
        return all(reader.is_exhausted for reader in self._readers)

    @property
    def has_output(self) -> bool:
        return any(reader.has_output for reader in self._readers)

    def read_output(self) -> RequestOutput:
        """Return what the replies have gained since the last call. Each finish reason is returned once."""
        outputs, first = [reader.read_output() for reader in self._readers], self.sequences[0]
        has_prompt_logprobs = first.params.prompt_logprobs is not None and first.prompt_length - 1 == len(
            first.prompt_logprobs
        )
        prompt_logprobs = first.prompt_logprobs if has_prompt_logprobs else None
        return RequestOutput(self.prompt_token_ids, outputs, prompt_logprobs, first.cached_token_count)


class _ReplyReader:
    def __init__(self, index: int, sequence: Sequence, tokenizer: Tokenizer | None) -> None:
        self._index, self._sequence, self._read_count, self.is_exhausted = index, sequence, 0, False
        self._text_stream = tokenizer and tokenizer.create_stream(sequence.params.stop)

    @property
    def has_output(self) -> bool:
        sequence = self._sequence
        return not self.is_exhausted and (bool(sequence.finish_reason) or len(sequence.token_ids) > self._read_count)

    def read_output(self) -> CompletionOutput:
        sequence, start, text = self._sequence, self._read_count, ""
        finish_reason = None if self.is_exhausted else sequence.finish_reason
        token_ids = sequence.token_ids[start:]
        self._read_count += len(token_ids)
        self.is_exhausted |= finish_reason is not None
        if text_stream := self._text_stream:
            text = "".join([text_stream.append_token(x) for x in token_ids if x not in sequence.sampler.stop_ids])
            text += text_stream.flush() if finish_reason else ""
        logprobs = None if sequence.params.logprobs is None else sequence.logprobs[start : self._read_count]
        return CompletionOutput(self._index, text, token_ids, logprobs, finish_reason, finish_reason and sequence.error)
