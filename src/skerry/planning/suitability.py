"""Which of the weights that a rule matches should take its format, so that a broad rule does what its author meant."""

from skerry.formats import F32, FORMATS, GroupedScheme
from skerry.layers.decoder import Decoder, find
from skerry.ops import Linear, NgramTable
from skerry.ops.attention import LatentHeads
from skerry.rules import Rule
from skerry.weights import Weight


class Suitability:
    def __init__(self, decoder: Decoder) -> None:
        self._weights = decoder.weights
        matrices = {linear.weight for linear in find(decoder, Linear) if linear.weight.size > linear.weight.shape[-1]}
        tables = {decoder.embed.table, *(table.weight for table in find(decoder, NgramTable))}
        absorbed = {weight for heads in find(decoder, LatentHeads) for weight in (heads.keys, heads.values)}
        self._products, self._matrices = matrices - tables, matrices | tables | absorbed

    def suited(self, rule: Rule) -> list[Weight]:
        """Norms, biases and convolutions take only F32. A router takes less only from a rule that is for routers alone.

        Formats such as W8A8 are for plain products: not for tables, nor for what latent attention absorbs.
        """
        if rule.format is None:
            return []
        matched = [weight for weight in self._weights if rule.match.holds_for(weight)]
        if rule.format is F32:
            return matched
        if not isinstance(rule.format, GroupedScheme) and rule.format.name not in FORMATS:  # it cannot be written
            return [weight for weight in matched if all(part.format is rule.format for part in weight.parts)]
        able = self._products if isinstance(rule.format, GroupedScheme) else self._matrices
        matched = [weight for weight in matched if weight in able]
        return [weight for weight in matched if weight.role != "router"] or matched
