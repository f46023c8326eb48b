"""Recognising free text, and turning it into features without a vocabulary or a language model."""

import itertools
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from manyarms_models.compiling import compiled

_MAX_CHARACTERS = 20_000  # the rest of a longer text is not read
_MAX_WORDS = 200
_SAMPLE = 2000
_MANY_TEXTS = 50

# Scripts that put no spaces between words: Thai, Lao, Burmese, Khmer, Japanese and Chinese.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff"
_PUNCTUATION = r"\s!-/:-@\[-`{-~\u2000-\u206f\u3000-\u303f"
_WORD = re.compile(f"[^{_PUNCTUATION}]+")
_SPOKEN_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|(?<!\S)[^\W\d_][^\s\d{_UNSPACED}]*+(?!\d)")
_TOKEN = re.compile(
    f"(?=([{_UNSPACED}]{{2}}))|(?<![^{_PUNCTUATION}{_UNSPACED}])([^{_PUNCTUATION}{_UNSPACED}]+)"
)
_FIRST_IDEOGRAPH = 0x2E80


def is_free_text(values: Iterable[object]) -> bool:
    """Tell whether a field holds sentences or titles, and not categories.

    It does if its values are long, or if they have a few words each and seldom repeat.
    """
    texts = [value for value in itertools.islice(values, _SAMPLE) if isinstance(value, str) and value]
    distinct = set(texts)
    if not distinct:
        return False
    words = np.mean([len(_SPOKEN_WORD.findall(text[:500])) for text in distinct])
    if 2 * len(distinct) <= len(texts):
        return bool(words >= (3 if len(distinct) > _MANY_TEXTS else 6))
    return bool(words >= (1.5 if len(distinct) > _MANY_TEXTS else 2.25))


def words_of(text: str) -> list[str]:
    """List a text's distinct words in lower case. In a script without spaces, character pairs are words."""
    tokens = dict.fromkeys(pair or word for pair, word in _TOKEN.findall(_normalized(text)))
    return list(tokens)[:_MAX_WORDS]


def text_vector(text: str, width: int) -> np.ndarray:
    """Hash a text's character 3- to 5-grams into a vector of length 1. An empty text gives zeros."""
    spaced = " ".join(["", *_WORD.findall(_normalized(text)), ""])
    return _hashed_ngrams(np.frombuffer(spaced.encode("utf-32-le", "surrogatepass"), np.uint32), width)


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFKC", text[:_MAX_CHARACTERS]).casefold()


@compiled
def _hashed_ngrams(characters: np.ndarray, width: int) -> np.ndarray:
    """Hash the n-grams by signed FNV-1a into a unit vector of presence. Stored models depend on this hash."""
    present = np.zeros((2, width))
    for start in range(len(characters)):
        code = np.uint64(0xCBF29CE484222325)
        letters = 0.0
        for character in characters[start : start + 5]:
            code = (code ^ np.uint64(character)) * np.uint64(0x100000001B3)
            letters += (
                2.5 if character >= _FIRST_IDEOGRAPH else 1.0
            )  # an ideograph says as much as a syllable
            if 2.5 <= letters <= 5:
                mixed = (code ^ (code >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
                present[mixed >> np.uint64(63), (mixed >> np.uint64(32)) % np.uint64(width)] = 1.0
    vector = present[0] - present[1]
    return vector / max(np.sqrt(np.sum(vector * vector)), 1.0)
