"""The types that an import can store its weights in."""

from corral.errors import ModelError

GENERATOR_DEFAULT = "Q8_0"
ENCODER_DEFAULT = "BF16"
PROJECTOR = "F16"

WRITTEN_DIRECTLY = ("F32", "F16", "BF16", "Q8_0")
# The smaller IQ types are left out: they need an importance matrix.
QUANTIZED_BY_LLAMA = (
    *("Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0"),
    *("Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)


def parse_weight_type(tag: str) -> str:
    known = WRITTEN_DIRECTLY + QUANTIZED_BY_LLAMA
    if tag.upper() not in known:
        raise ModelError(f"'{tag}' is not a weight type. Choose one of: {', '.join(known)}.")
    return tag.upper()
