import onnx.parser
import pytest

from csaport.export.tracing.limits import check_limits
from csaport.runtime import InputError

CACHE_INPUTS = "float[1,1,8,4] c, float[1,1,2,4] u, int64[1] i"
TOP_K = "(float[5000] x) => (float[{0}] v, int64[{0}] i) <int64[1] k = {{{0}}}> {{ [n] v, i = TopK<sorted={1}>(x, k) }}"


def parse_model(text):
    return onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["" : 24]> g {text}')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "(float[65536,1] a, float[1,32768] b) => (float[1,1] y) { big = MatMul(a, b) y = ReduceSum(big) }",
            r"big .* 2\^31",
        ),
        ("(float[n] x) => (float[n] y) { y = Relu(x) }", "x has no fixed shape"),
        (TOP_K.format(3841, 1), "n: top-k is 3841"),
        (TOP_K.format(8, 0), "n: .* must be sorted"),
        ("(bool[4] a) => (bool[4] y) { [n] y = Where(a, a, a) }", "n: .* no Where for bool"),
        ("(bfloat16[4] a) => (bool[4] y) { [n] y = Less(a, a) }", "no Less for bfloat16"),
        (
            "(int8[4] a, bfloat16 s) => (bfloat16[4] y) { y = DequantizeLinear(a, s) }",
            "no DequantizeLinear for bfloat16",
        ),
        ("(bool[4] a) => (bool[8] y) <int64[1] r = {2}> { [n] y = Tile(a, r) }", "n: Tile is not among"),
        ("(float[8] a, int64[1] s) => (float[2] y) { y = Slice(a, s, s) }", "only at run time"),
        ('(float[4] a, int64[4] i) => (float[4] y) { y = ScatterElements<reduction="add">(a, i, a) }', "reduction"),
        (
            f"({CACHE_INPUTS}) => (float[1,1,8,4] y) {{ t = TensorScatter(c, u, i) y = Relu(t) }}",
            "from an input to an output",
        ),
    ],
)
def test_each_limit_is_enforced(text, message):
    with pytest.raises(InputError, match=message):
        check_limits(parse_model(text))


@pytest.mark.parametrize(
    "text", [TOP_K.format(3840, 1), f"({CACHE_INPUTS}) => (float[1,1,8,4] y) {{ y = TensorScatter(c, u, i) }}"]
)
def test_graphs_at_the_limits_pass(text):
    assert check_limits(parse_model(text)) is None
