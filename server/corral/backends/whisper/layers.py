"""Whisper's encoder and decoder, as ONNX graphs."""

from onnx import TensorProto

from corral.backends.whisper.graph import CONTRIB, Graph
from corral.backends.whisper.weights import Weights
from corral.modelinfo.whisper import WhisperConfig

_HEADS_FIRST, _HEADS_FIRST_TRANSPOSED = (0, 2, 1, 3), (0, 2, 3, 1)


def encoder_graph(weights: Weights, config: WhisperConfig) -> Graph:
    """From a `spectrogram` to the `sound_keys` and `sound_values` of each decoder layer."""
    graph = Graph(weights)
    x = graph.input("spectrogram")
    for module, stride in (("encoder.conv1", 1), ("encoder.conv2", 2)):
        x = graph.op("Conv", x, *graph.parameters(module), pads=[1, 1], strides=[stride])
        x = graph.op("Gelu", x)
    x = graph.op("Transpose", x, perm=[0, 2, 1])
    x = graph.op("Add", x, graph.constant(weights["position_embd.encoder"]))
    for number in range(config.encoder_layers):
        layer, heads = f"encoder.layers.{number}", config.encoder_attention_heads
        projections = _self_projections(graph, x, layer)
        mixed = graph.op("MultiHeadAttention", *projections, domain=CONTRIB, num_heads=heads)
        x = graph.op("Add", x, graph.linear(mixed, f"{layer}.self_attn.out_proj"))
        x = _feed_forward(graph, x, layer)
    x = graph.norm(x, "encoder.layer_norm")
    for number in range(config.decoder_layers):
        attention = f"decoder.layers.{number}.encoder_attn"
        keys, values = (graph.linear(x, f"{attention}.{part}_proj") for part in "kv")
        graph.output(f"sound_keys{number}", _by_head(graph, keys, config, _HEADS_FIRST_TRANSPOSED))
        graph.output(f"sound_values{number}", _by_head(graph, values, config, _HEADS_FIRST))
    return graph


def decoder_graph(weights: Weights, config: WhisperConfig) -> Graph:
    """From `embeddings` to the `logits` after each sequence's last, and its `queries` of the sound.

    The `new_` keys and values of the text are meant to be bound to the same memory as the old.
    """
    graph, heads = Graph(weights), config.decoder_attention_heads
    x, queries = graph.input("embeddings"), []
    lengths = [graph.input(name, TensorProto.INT32) for name in ("last_positions", "longest")]
    for number in range(config.decoder_layers):
        layer, caches = f"decoder.layers.{number}", (f"text_keys{number}", f"text_values{number}")
        mixed = graph.op(
            "GroupQueryAttention",
            *_self_projections(graph, x, layer),
            *map(graph.input, caches),
            *lengths,
            outputs=[f"new_{cache}" for cache in caches],
            domain=CONTRIB,
            num_heads=heads,
            kv_num_heads=heads,
        )
        x = graph.op("Add", x, graph.linear(mixed, f"{layer}.self_attn.out_proj"))
        x, query = _attend_to_sound(graph, x, number, config)
        x = _feed_forward(graph, x, layer)
        queries.append(query)
    last = graph.constant([-1])
    x = graph.norm(graph.op("Gather", x, last, axis=1), "decoder.layer_norm")
    graph.output("logits", graph.linear(x, "decoder.embed_tokens"))
    graph.output("queries", graph.op("Gather", graph.op("Concat", *queries, axis=1), last, axis=2))
    return graph


def _self_projections(graph: Graph, x: str, layer: str) -> list[str]:
    x = graph.norm(x, f"{layer}.self_attn_layer_norm")
    return [graph.linear(x, f"{layer}.self_attn.{part}_proj") for part in "qkv"]


def _attend_to_sound(graph: Graph, x: str, number: int, config: WhisperConfig) -> tuple[str, str]:
    """For a single query, two plain products take half the time of the fused operator."""
    attention = f"decoder.layers.{number}.encoder_attn"
    scale = (config.d_model / config.decoder_attention_heads) ** -0.5
    query = graph.linear(graph.norm(x, f"{attention}_layer_norm"), f"{attention}.q_proj", scale)
    query = _by_head(graph, query, config, _HEADS_FIRST)
    shares = graph.op("Softmax", graph.op("MatMul", query, graph.input(f"sound_keys{number}")))
    mixed = graph.op("MatMul", shares, graph.input(f"sound_values{number}"))
    mixed = graph.op("Transpose", mixed, perm=_HEADS_FIRST)
    mixed = graph.op("Reshape", mixed, graph.constant([0, 0, -1]))
    return graph.op("Add", x, graph.linear(mixed, f"{attention}.out_proj")), query


def _feed_forward(graph: Graph, x: str, layer: str) -> str:
    wide = graph.linear(graph.norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1")
    return graph.op("Add", x, graph.linear(graph.op("Gelu", wide), f"{layer}.fc2"))


def _by_head(graph: Graph, x: str, config: WhisperConfig, order: tuple[int, ...]) -> str:
    shape = graph.constant([0, 0, config.decoder_attention_heads, -1])
    return graph.op("Transpose", graph.op("Reshape", x, shape), perm=order)
