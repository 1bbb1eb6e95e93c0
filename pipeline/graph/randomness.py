"""Which nodes draw random numbers."""

from graphkiln.pipeline.graph.model import Node

ALWAYS_RANDOM_OPS = frozenset(
    [
        *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
        *("Bernoulli", "Multinomial"),
        # TensorFlow's, besides those of the same names.
        *("RandomCrop", "RandomGamma", "RandomPoisson", "RandomPoissonV2", "RandomShuffle"),
        *("RandomStandardNormal", "RandomUniformInt"),
        *("ParameterizedTruncatedNormal", "TruncatedNormal"),
    ]
)
RANDOM_OPS = ALWAYS_RANDOM_OPS | {"Dropout"}


def draws(node: Node) -> bool:
    """Whether a node's results may differ from run to run, given the constants that it reads."""
    if node.op != "Dropout":
        return node.op in ALWAYS_RANDOM_OPS
    if node.version < 7:
        return not node.attributes.get("is_test") and node.attributes.get("ratio") != 0
    ratio, training = node.optional_input(1), node.optional_input(2)
    return training is not None and not any(v.is_zero for v in (training, ratio) if v)
