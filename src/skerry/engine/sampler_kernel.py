"""Sampling in a few vector passes over the logits, with no sort.

Top-k finds its threshold by bisection. Top-p is rejection sampling: draw a token, and if those above it already fill
the nucleus, draw again among only those. That is exact, and takes 1 + ln(1 / top_p) draws on average.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from skerry.backends.cpu import vector
from skerry.backends.cpu.vector import Kernel, Pointer, Record, Type, Value, exp, f32, i32, i64, maximum, minimum, where

WIDTH = 32  # lanes on every instruction set, so that sums have one order and a seed has one meaning
FAINTEST = -80.0  # a log weight below this counts as zero, which keeps slow subnormals out of the sums
NOT_A_NUMBER, NOTHING_ALLOWED = -1, -2
_BISECTIONS = 40
_u64 = Type("unsigned", 64)


class Settings(Record):
    vocabulary = vector.integer()
    scratch = vector.address(f32)  # the vocabulary, rounded up to WIDTH
    penalty = vector.real()
    presence_penalty = vector.real()
    frequency_penalty = vector.real()
    biases = vector.integer()
    biased_tokens = vector.address(i32)
    bias_values = vector.address(f32)
    coldness = vector.real()  # 1 / temperature
    greedy = vector.integer()
    top_k = vector.integer()
    top_p = vector.real()
    min_p = vector.real()
    key = vector.integer()  # of the random numbers


class Choice(Record):
    """The arguments of `choose_token` with no mask, and what it gave."""

    settings = vector.address()
    logits = vector.integer()
    position = vector.integer()
    prompt = vector.integer()
    history = vector.integer()
    token = vector.integer()


class Choices(Record):
    choose_token = vector.integer()
    choices = vector.address()


class _Scores:
    """The kernel's own copy of the logits, seen as rows of WIDTH. Later it holds unnormalised probabilities."""

    def __init__(self, k: Kernel, settings: Settings) -> None:
        self.k, self.values, self.count = k, settings.scratch, settings.vocabulary

    @contextmanager
    def rows(self) -> Iterator[Pointer]:
        with self.k.loop(0, self.count, WIDTH) as start:
            yield self.values + start

    def copy(self, logits: Pointer) -> None:
        last_row = (self.count - 1) // WIDTH * WIDTH
        with self.k.loop(0, last_row, WIDTH) as i:
            (self.values + i).store((logits + i).load(WIDTH))
        (self.values + last_row).store(self.k.constant(f32[WIDTH], -math.inf))
        with self.k.loop(last_row, self.count) as i:
            self.values[i] = logits[i]

    def adjust(self, settings: Settings, logits: Pointer, history: Pointer, prompt: Value, seen: Value) -> None:
        """Apply the penalties and biases. `history` has `seen` tokens, and the answer starts at `prompt`."""
        k = self.k
        with k.loop(seen) as i:
            logit = logits[history[i]]  # from the original, so a token that occurs twice is penalised once
            logit = where(logit < 0, logit * settings.penalty, logit / settings.penalty)
            self.values[history[i]] = logit - where(i >= prompt, settings.presence_penalty, 0.0)
        with k.loop(prompt, seen) as i:
            self.values[history[i]] -= settings.frequency_penalty
        with k.loop(settings.biases) as i:
            self.values[settings.biased_tokens[i]] += settings.bias_values[i]

    def keep_allowed(self, mask: Pointer) -> None:
        """One word of the mask is one row."""
        lanes = self.k.constant(i32[WIDTH], range(WIDTH))
        with self.k.loop(0, self.count, WIDTH) as start:
            allowed = (mask[start // WIDTH] >> lanes & 1).differs(0)
            (self.values + start).store(where(allowed, (self.values + start).load(WIDTH), -math.inf))

    def largest(self) -> Value:
        """Infinite if any score is NaN."""
        top = self.k.variable(f32[WIDTH], -math.inf)
        with self.rows() as row:
            top.value = maximum(top.value, minimum(row.load(WIDTH), math.inf))
        return top.value.max()

    def first_equal_to(self, score: Value) -> Value:
        first = self.k.variable(i32[WIDTH], 2**30)
        with self.k.loop(0, self.count, WIDTH) as start:
            found = where((self.values + start).load(WIDTH).equals(score), start.to(i32), first.value)
            first.value = minimum(first.value, found)
        return (first.value + self.k.constant(i32[WIDTH], range(WIDTH))).min()

    def threshold(self, rank: Value, top: Value, faintest: Value) -> Value:
        """A score that the `rank` largest reach, and besides them only those that tie with the last."""
        k = self.k
        least = k.variable(f32[WIDTH], math.inf)
        with self.rows() as row:
            least.value = minimum(where(row.load(WIDTH) > -math.inf, row.load(WIDTH), top), least.value)
        low, high = vector.Variable(maximum(faintest, least.value.min())), vector.Variable(top)
        with k.loop(_BISECTIONS):
            middle = low.value * 0.5 + high.value * 0.5
            counts = k.variable(i32[WIDTH])
            with self.rows() as row:
                counts.value = counts.value + (row.load(WIDTH) >= middle).to(i32)
            reached = counts.value.sum().to(i64)
            settled = reached.equals(rank) | middle.equals(low.value)
            low.value = where(reached >= rank, middle, low.value)
            k.leave_if(settled | middle.equals(high.value))
            high.value = where(reached >= rank, high.value, middle)
        return low.value

    def exponentiate(self, top: Value, coldness: Value, threshold: Value) -> Value:
        """Turn scores into weights, the largest being 1, and return each lane's sum."""
        sums = self.k.variable(f32[WIDTH])
        with self.rows() as row:
            scaled = (row.load(WIDTH) - top) * coldness
            kept = (row.load(WIDTH) >= threshold) & (scaled > FAINTEST)
            weights = where(kept, exp(maximum(scaled, FAINTEST)), 0.0)
            row.store(weights)
            sums.value = sums.value + weights
        return sums.value

    def sums_from(self, floor: Value) -> Value:
        """Each lane's sum of the weights that reach `floor`."""
        sums = self.k.variable(f32[WIDTH])
        with self.rows() as row:
            sums.value = sums.value + where(row.load(WIDTH) >= floor, row.load(WIDTH), 0.0)
        return sums.value

    def draw(self, floor: Value, sums: Value, bits: Value) -> Value:
        """Draw among the weights that reach `floor`: first a lane by its sum, then a token within it."""
        k = self.k
        lanes = k.scratch(f32, WIDTH)
        lanes.store(sums)
        lane = _walk(lanes, k.constant(i64, WIDTH), 1, k.constant(f32, 0), _uniform(bits) * sums.sum())
        return lane + _walk(self.values + lane, self.count - lane, WIDTH, floor, _uniform(bits << 24) * lanes[lane])


def _walk(weights: Pointer, stop: Value, stride: int, floor: Value, target: Value) -> Value:
    """Where the running sum passes `target`, or the last eligible place if rounding leaves it short."""
    k = weights.k
    total, place = k.variable(f32), k.variable(i64)
    with k.loop(0, stop, stride) as i:
        eligible = (weights[i] >= floor) & (weights[i] > 0)
        place.value = where(eligible, i, place.value)
        total.value = total.value + where(eligible, weights[i], 0.0)
        k.leave_if(total.value > target)
    return place.value


def _uniform(bits: Value) -> Value:
    return (bits >> 40).to(i32).to(f32) * 2.0**-24


def _random_bits(key: Value, counter: Value) -> Value:
    """Output number `counter` of SplitMix64."""
    bits = (key + counter * 0x9E3779B97F4A7C15).to(_u64)
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def choose_token(k: Kernel) -> None:
    """Gives the token, NOTHING_ALLOWED, or NOT_A_NUMBER if a logit is NaN or the largest is infinite."""
    settings, logits, position = Settings(k.pointer()), k.pointer(f32), k.integer()
    prompt, mask, history = k.integer(), k.pointer(i32), k.pointer(i32)  # each address is 0 where it is not needed
    scores = _Scores(k, settings)
    scores.copy(logits)
    scores.adjust(settings, logits, history, prompt, where(history.address.differs(0), position, 0))
    largest = vector.Variable(scores.largest())
    with k.when(abs(largest.value).equals(math.inf)):
        k.give(NOT_A_NUMBER)
    with k.when(mask.address.differs(0)):
        scores.keep_allowed(mask)
        largest.value = scores.largest()
    top = largest.value
    with k.when(top.equals(-math.inf)):
        k.give(NOTHING_ALLOWED)
    with k.when(settings.greedy.differs(0)):
        k.give(scores.first_equal_to(top))

    threshold = k.variable(f32, -math.inf)
    with k.when(settings.top_k > 0):
        threshold.value = scores.threshold(settings.top_k, top, top + FAINTEST / settings.coldness)
    sums = vector.Variable(scores.exponentiate(top, settings.coldness, threshold.value))
    nucleus = sums.value.sum() * settings.top_p
    floor = vector.Variable(settings.min_p)
    with k.when(floor.value > 0):
        sums.value = scores.sums_from(floor.value)
    with k.loop(scores.count) as attempt:  # every rejection rules out a token
        token = scores.draw(floor.value, sums.value, _random_bits(settings.key, (position << 32) + attempt))
        with k.when(settings.top_p >= 1):
            k.give(token)
        floor.value = (scores.values[token].view(i32) + 1).view(f32)
        sums.value = scores.sums_from(floor.value)
        above = sums.value.sum()
        with k.when((above < nucleus) | above.equals(0)):
            k.give(token)


def choose_tokens(k: Kernel) -> None:
    """A stage for a team. One item is one choice, and its scores go in the thread's workspace."""
    stage = Choices(k.pointer())
    choice, workspace, words = Choice(stage.choices)[k.integer()], k.pointer(), len(Settings.names)
    settings = Settings(k.scratch(i64, words))
    settings.pointer.store(choice.settings.cast(i64).load(words))
    settings.write(scratch=workspace.address)
    arguments = settings.pointer, choice.logits, choice.position, choice.prompt, 0, choice.history
    choice.write(token=k.call(stage.choose_token, *arguments))
