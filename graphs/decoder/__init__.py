"""The stateless stages of the decoder, between which the attention layers run.

Each token has S residual `streams`, and a `mixing` matrix [S + 1, S] that combines them with a sublayer's output `y`
into the next streams. Both are float32. Each stage first applies the previous sublayer's residual update. In V4.1,
`mixing` has one more row: the weights with which the next sublayer reads the streams.
"""
