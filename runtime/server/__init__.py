"""An HTTP server with OpenAI's API, on an `Engine`. It needs the `serve` extra."""
