"""How much of a model one token reads."""

from fractions import Fraction

from skerry.layers.decoder import Decoder, find
from skerry.layers.feedforward import RoutedExperts
from skerry.ops import NgramTable
from skerry.weights import Weight


def shares_read(decoder: Decoder) -> dict[Weight, Fraction]:
    """Of each weight. The embedding counts only where the head shares it."""
    shares = dict.fromkeys(find((decoder.blocks, decoder.head), Weight), Fraction(1))
    for layer in find(decoder, RoutedExperts):
        shares |= dict.fromkeys(find(layer.experts, Weight), Fraction(layer.routing.active, layer.routing.experts))
    for table in find(decoder, NgramTable):
        shares[table.weight] = Fraction(len(table.sizes), table.weight.shape[0])
    return shares
