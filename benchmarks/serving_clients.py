"""A server in a thread, and clients that take almost none of the CPU time that is being measured."""

import json
import socket
from contextlib import ExitStack

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from csaport.runtime import Engine
from csaport.runtime.text.chat import ASSISTANT, END_OF_THOUGHT, USER
from csaport.runtime.text.tokenizer import TokenizerFiles

_MAX_RESPONSE_BYTES = 2**20


def open_engine(directory, **options):
    """Return an engine with a tokenizer in which every id has text, as nearly all of a real model's have."""
    engine, markers = Engine(directory, **options), [USER, ASSISTANT, END_OF_THOUGHT]
    tokens = ["<begin>", "<end>", *markers, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"\u0120word{index}" for index in range(engine.vocabulary - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(markers)
    engine._tokenizer_files = TokenizerFiles(tokenizer.to_str().encode(), None)
    return engine


def stream_concurrently(port, path, bodies):
    """Send each of `bodies` on its own connection, and wait for all the streams. The kernel buffers those not read."""
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in bodies]
        for connection, body in zip(connections, bodies, strict=True):
            content = json.dumps(body | {"stream": True, "ignore_eos": True})
            headers = f"host: localhost\r\nconnection: close\r\ncontent-length: {len(content)}"
            connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode())
        for connection in connections:
            response = connection.recv(_MAX_RESPONSE_BYTES, socket.MSG_WAITALL)
            if b'"finish_reason":"length"' not in response:
                raise RuntimeError(f"the stream did not reach max_tokens: {response[-300:]}")
