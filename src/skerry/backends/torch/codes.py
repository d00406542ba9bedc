"""The reference for the quantized caches that `skerry.cache.codes` describes. It decodes pages to read them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from skerry.backends.torch.rotation import rotate
from skerry.cache.codes import CENTRE_PAGES, SHARE_ONE, SMALLEST_SCALE, Codes
from skerry.cache.layout import PAGE_TOKENS, KeysAndValues
from skerry.ops import Rotation

_LARGEST_HALF = torch.finfo(torch.float16).max


def to_half(x: Tensor) -> Tensor:
    return x.clamp(-_LARGEST_HALF, _LARGEST_HALF).half()


class CodedPages:
    """A page is int16 [heads, words]. Entries are [token, *entry_shape]."""

    def __init__(self, layer: KeysAndValues, rotation: Rotation, device: torch.device) -> None:
        assert layer.codes
        self._head, self._latent, self._interleaved = layer.codes, layer.latent or 0, rotation.interleaved
        self._turns = torch.from_numpy(rotation.page_table()).to(device)

    def place_centre(self, page: Tensor, number: int, previous: Tensor, first_entry: Tensor) -> None:
        """A running mean of the pages' first keys. A sequence's very first is unlike the others, and is left behind."""
        if self._head.centred:
            centre = first_entry[0, :, self._latent :]
            if not self._head.turning:
                centre = rotate(centre, self._turns[PAGE_TOKENS + 1], self._interleaved)
            if number > 1:
                before = rotate(self._centre(previous).float(), self._turns[PAGE_TOKENS], self._interleaved)
                centre = before + (centre - before) / min(number, CENTRE_PAGES)
            self._centre(page)[:] = to_half(centre)

    def write(self, page: Tensor, slot: int, entries: Tensor) -> None:
        head, slots = self._head, slice(slot, slot + len(entries))
        keys, values = entries[:, 0, :, self._latent :], entries[:, -1, :, : head.values.size]
        keys, values = keys.transpose(0, 1), values.transpose(0, 1)
        if head.centred:
            centres = self._turned_centres(page)[:, slots]
            ratios = (keys * centres).sum(-1) / (centres * centres).sum(-1).clamp(min=SMALLEST_SCALE)
            shares = (ratios * SHARE_ONE).clamp(-127, 127).round()
            self._shares(page)[:, slots] = shares.to(torch.int8)
            keys = keys - centres * (shares / SHARE_ONE)[..., None]
        for x, (codes, words, scales) in zip((keys, values), self._parts(page), strict=True):
            numbers, scales[:, slots] = _round(_mix(pad(x, (0, codes.padded - codes.size)), codes), codes)
            words[:, slots] = _pack(numbers, codes)

    def read(self, pages: Tensor) -> Tensor:
        """The entries of each of a stack of pages."""
        keys, values = (
            _unmix(_unpack(words, codes) * scales.float()[..., None], codes)[..., : codes.size]
            for codes, words, scales in self._parts(pages)
        )
        if self._head.centred:
            keys = keys + self._turned_centres(pages) * (self._shares(pages) / SHARE_ONE)[..., None]
        entries = torch.cat((values, keys), -1)[:, None] if self._latent else torch.stack((keys, values), 1)
        return entries.movedim(3, 1)

    def _parts(self, page: Tensor) -> list[tuple[Codes, Tensor, Tensor]]:
        """For keys and then values, views of their words [..., token, word] and scales [..., token]."""
        head = self._head
        return [
            (
                codes,
                page.narrow(-1, words_at, PAGE_TOKENS * codes.all_words).unflatten(-1, (PAGE_TOKENS, -1)),
                page.narrow(-1, scales_at, PAGE_TOKENS).view(torch.bfloat16),
            )
            for codes, words_at, scales_at in (
                (head.keys, 0, head.key_scales_at),
                (head.values, head.values_at, head.value_scales_at),
            )
        ]

    def _shares(self, page: Tensor) -> Tensor:
        return page[..., self._head.shares_at : self._head.centre_at].view(torch.int8)

    def _centre(self, page: Tensor) -> Tensor:
        return page.narrow(-1, self._head.centre_at, self._head.keys.size).view(torch.float16)

    def _turned_centres(self, page: Tensor) -> Tensor:
        centres = self._centre(page).float()[..., None, :].expand(*page.shape[:-1], PAGE_TOKENS, -1)
        return rotate(centres, self._turns[:PAGE_TOKENS], self._interleaved) if self._head.turning else centres


def _hadamard(x: Tensor) -> Tensor:
    for shift in range(x.shape[-1].bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << shift)).unbind(-2)
        x = torch.stack((low + high, low - high), -2).flatten(-3)
    return x


def _mix(x: Tensor, codes: Codes) -> Tensor:
    for first, factors in codes.mixings():
        before, run, after = x.tensor_split([first, first + len(factors)], -1)
        x = torch.cat((before, _hadamard(run * x.new_tensor(factors)), after), -1)
    return x


def _unmix(x: Tensor, codes: Codes) -> Tensor:
    for first, factors in reversed(codes.mixings()):
        before, run, after = x.tensor_split([first, first + len(factors)], -1)
        x = torch.cat((before, _hadamard(run) * x.new_tensor(factors), after), -1)
    return x


def _round(x: Tensor, codes: Codes) -> tuple[Tensor, Tensor]:
    """Integers and their bfloat16 scale."""
    low, high = x.aminmax(dim=-1, keepdim=True)
    scales = torch.where(-low >= high, low, high) * x.new_tensor([1 / reach for reach in codes.reaches])
    scales = (scales.view(torch.int32) & -0x10000).view(torch.float32)
    exact = x[..., None, :] * torch.where(scales.abs() > SMALLEST_SCALE, 1 / scales, 0)[..., None]
    numbers = exact.clamp(codes.lowest, -1 - codes.lowest).round()
    best = ((exact - numbers).square().sum(-1) * scales * scales).argmin(-1, keepdim=True)
    return numbers.take_along_dim(best[..., None], -2)[..., 0, :].int(), scales.gather(-1, best)[..., 0].bfloat16()


def _pack(numbers: Tensor, codes: Codes) -> Tensor:
    fields, width = numbers.unflatten(-1, (codes.fields, -1)), 16 // codes.fields
    if not codes.extra_words:
        return _join(fields, width).short()
    lowest = pad(_join(fields & 1, 1), (0, 4 * codes.extra_words - codes.words))
    return torch.cat((_join(fields >> 1, width), _join(lowest.unflatten(-1, (4, -1)), 4)), -1).short()


def _unpack(words: Tensor, codes: Codes) -> Tensor:
    width = 16 // codes.fields
    fields = _part(words[..., : codes.words], codes.fields, width)
    fields -= fields >> width - 1 << width  # the top bit is the sign
    if codes.extra_words:
        lowest = _part(words[..., codes.words :], 4, 4).flatten(-2)[..., : codes.words]
        fields = 2 * fields + _part(lowest, codes.fields, 1)
    return fields.flatten(-2)


def _join(fields: Tensor, width: int) -> Tensor:
    """From [..., field, word] to words."""
    shifts = width * torch.arange(fields.shape[-2], device=fields.device)[:, None]
    return ((fields & (1 << width) - 1) << shifts).sum(-2)


def _part(words: Tensor, count: int, width: int) -> Tensor:
    shifts = width * torch.arange(count, dtype=words.dtype, device=words.device)[:, None]
    return words[..., None, :] >> shifts & (1 << width) - 1
