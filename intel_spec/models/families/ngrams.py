"""Reads the sizes of Qwen4's embeddings of n-grams, and derives their hash as its makers do."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from intel_spec.models.families.common import Parts
from intel_spec.models.families.config import Config
from intel_spec.models.layers.convolution import Convolution
from intel_spec.models.layers.ngrams import Ngrams, NgramTable

_MOST_ORDER, _MOST_HEADS = 4, 16
_MOST_HEAD_ROWS = 30_000_000  # below 2^25, for the hash in a graph's 32-bit integers
_MOST_ROWS = 2**31 - 1


def ngrams_by_layer(config: Config, parts: Parts, streams: int) -> dict[int, Ngrams]:
    config.ignore("ple_.*|.*ngram.*|seed|number_of_conv_states")
    listed = config.get("ple_layer_ids") or []  # which counts from 1
    if not isinstance(listed, list) or not all(
        type(n) is int and n - 1 in parts.layers for n in listed
    ):
        raise config.unknown("ple_layer_ids")
    primes = _primes_from(config.size("ngram_vocab_size_base", 20_000_000, most=_MOST_HEAD_ROWS))
    layers = (n - 1 for n in sorted(set(listed)))
    return {
        layer: _ngrams(config, parts, layer, streams, _table(config, parts, layer, number, primes))
        for number, layer in enumerate(layers)
    }


def _ngrams(config: Config, parts: Parts, layer: int, streams: int, table: NgramTable) -> Ngrams:
    wide, taps = streams * parts.width, config.size("ple_conv_kernel_size", 4, most=64)
    key_norm, query_norm, convolution_norm = (
        replace(parts.norm(layer, f"ple.norm_{each}"), groups=streams)
        for each in ("key", "query", "conv")
    )
    weights = parts.vector(layer, "ple.conv1d.weight", wide, 1, taps)
    return Ngrams(
        table,
        parts.linear(layer, "ple.key_proj", table.width, wide),
        parts.linear(layer, "ple.value_proj", table.width, parts.width),
        key_norm,
        query_norm,
        convolution_norm,
        Convolution(weights, dilation=len(table.multipliers)),
    )


def _table(
    config: Config, parts: Parts, layer: int, number: int, primes: Iterator[int]
) -> NgramTable:
    """A GGUF file has the numbers of the hash, in place of what they come from."""
    order, width = (
        config.size("ngram_size", 3, _MOST_ORDER),
        config.size("ple_embed_dim", parts.width),
    )
    heads = (order - 1) * config.size("heads_per_ngram", 8, _MOST_HEADS)
    if not heads or width % heads:
        raise config.unknown("heads_per_ngram" if heads else "ngram_size")
    sizes = tuple(config.each("_ngram_sizes", list(itertools.islice(primes, heads))))
    if not all(type(each) is int and 0 < each < 2**25 for each in sizes):
        raise config.unknown("_ngram_sizes")
    shards = config.size("split_ngram_parts", 512)
    step = config.size("make_ngram_vocab_size_divisible_by", 128, _MOST_ROWS)
    if (rows := -(-sum(sizes) // step) * step) % shards or rows > _MOST_ROWS:
        raise config.unknown("split_ngram_parts")
    seed, ends = config.get("seed", 1234), config.get("_ngram_boundary", config.get("eos_token_id"))
    end, vocabulary = (
        ends[0] if isinstance(ends, list) and ends else ends,
        config.size("vocab_size"),
    )
    if type(end) is not int or type(seed) is not int or not 0 <= end < vocabulary:
        raise config.unknown("eos_token_id" if type(seed) is int else "seed")
    most = (2**63 - 1) // vocabulary
    usual = [2 * (_splitmix(seed + 10_007 * number, n + 2) % (most // 2)) + 1 for n in range(order)]
    multipliers = config.each("_ngram_multipliers", usual)
    if not all(type(each) is int and 0 < each <= most for each in multipliers):
        raise config.unknown("_ngram_multipliers")
    name = "ple.ple_embedding.ngram_embedding"
    stack = replace(parts.linear(layer, name, width // heads, rows // shards), stack=(shards,))
    return NgramTable(stack, tuple(multipliers), sizes, end)


def _splitmix(seed: int, step: int) -> int:
    """Gives a number of the generator SplitMix64."""
    value = (seed + step * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        value = (value ^ value >> shift) * factor % 2**64
    return value ^ value >> 31


def _primes_from(first: int) -> Iterator[int]:
    for number in itertools.count(max(2, first)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number
