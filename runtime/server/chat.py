"""/v1/chat/completions. deepseek-recipe finds the reasoning, content, tool calls and stop strings of a reply."""

import deepseek_recipe as recipe
import msgspec

from ..engine.engine import Engine
from ..engine.outputs import CompletionOutput, RequestOutput
from ..engine.sequence import Sequence
from ..text.chat import END_OF_THOUGHT
from ..text.tokenizer import Tokenizer
from .chat_prompts import ChatPrompt, ChatPromptEncoder
from .errors import ApiError, create_unsupported_error
from .job import Job, JsonObject
from .protocol import ChatBody

_FINISH_REASONS = {"stop": recipe.InferenceFinishReason.Stop, "length": recipe.InferenceFinishReason.Length}


class ChatJob(Job):
    id_prefix, object_name, chunk_object_name = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, engine: Engine, body: ChatBody, model_name: str, encoder: ChatPromptEncoder) -> None:
        super().__init__(engine, body, model_name, 1)
        self._body, self._encoder = body, encoder

    def prepare(self) -> None:
        body, tokenizer = self._body, self.engine.tokenizer
        if len(token_limits := {body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ: give only one", param="max_tokens")
        if (max_tokens := next(iter(token_limits), None)) == 0:
            raise ApiError(400, "max_tokens must be at least 1, got 0", param="max_tokens")
        body.create_sampling_params()  # checks the limits before the prompt is encoded
        prompt = self._encoder.encode_prompt(body)
        options = body.response_format.get_constraint_options() if body.response_format else {}
        stage = prompt.parsing_options.thinking_initial_stage
        if any(x is not None for x in options.values()) and stage and stage.starts_in_reasoning():
            options["constraint_start_id"] = tokenizer.get_token_id(END_OF_THOUGHT)
            if options["constraint_start_id"] is None:
                raise create_unsupported_error("response_format", f"in thinking mode without a {END_OF_THOUGHT} token")
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        params = body.create_sampling_params(
            max_tokens=max_tokens, logprobs=logprobs, stop=(), detokenize=False, **options
        )
        self.requests.append(request := self.engine.create_request(prompt.token_ids, params))
        for index, sequence in enumerate(request.sequences):
            self.choices.append(_ChatChoice(index, sequence, prompt, self._encoder, tokenizer, body.stream))


class _ChatChoice:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        prompt: ChatPrompt,
        encoder: ChatPromptEncoder,
        tokenizer: Tokenizer,
        is_streamed: bool,
    ) -> None:
        self._index, self._stop_ids, self._tokenizer = index, sequence.sampler.stop_ids, tokenizer
        generator = recipe.ChatCompletionRequest.chunk_generator(prompt.request, "", "")
        self._processor = recipe.StreamProcessor(generator, prompt.parsing_options, encoder.recipe_tokenizer)
        self._response = None if is_streamed else recipe.ChatCompletionResponse("", "", 0, 0, 0)
        self._chunks = self._processor.push(recipe.InferenceChunk.ready())
        self.is_finished, self.token_count, self.reasoning_token_count = False, 0, 0

    def process_output(self, request_output: RequestOutput, output: CompletionOutput) -> list[JsonObject]:
        chunks, self._chunks, processor = self._chunks, [], self._processor
        for index, token_id in enumerate(output.token_ids):
            if processor.finished:
                break
            self.token_count += 1
            if token_id not in self._stop_ids and self._has_text(token_id):
                entry = output.logprobs and output.logprobs[index]
                logprobs = [(entry.logprob, [x for x in entry.top.items() if self._has_text(x[0])])] if entry else None
                chunks += processor.push(recipe.InferenceChunk.tokens([token_id], logprobs))
        if output.finish_reason and not processor.finished:
            chunks += processor.push(recipe.InferenceChunk.finish(_FINISH_REASONS[output.finish_reason]))
        self.is_finished = processor.finished
        if self._response is None:
            return [self._extract_choice(chunk.to_json()) for chunk in chunks]
        for chunk in chunks:
            assert isinstance(chunk, recipe.ChatCompletionChunk)
            self._response.accumulate(chunk)
        if self.is_finished:
            self._result = self._extract_choice(self._response.to_json())
        return []

    def _has_text(self, token_id: int) -> bool:
        return self._tokenizer.get_token(token_id) is not None

    def _extract_choice(self, content: str) -> JsonObject:
        response = msgspec.json.decode(content)
        if usage := response.get("usage"):
            self.reasoning_token_count = usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0)
        return response["choices"][0] | {"index": self._index}

    def create_result(self) -> JsonObject:
        return self._result
