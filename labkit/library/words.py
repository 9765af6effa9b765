"""The terms by which text is searched.

Short technical terms such as C, C++ and C# are kept. Chinese, Japanese, Korean and Thai, whose words are
not reliably set apart by spaces, are matched by pairs of characters.
"""

import re
import unicodedata
from functools import lru_cache

import Stemmer
from bm25s.stopwords import STOPWORDS_EN

_HAN = "\u3400-\u9fff\U00020000-\U0002ffff"
_UNSPACED = f"{_HAN}\u0e01-\u0e4e\u3041-\u30fa\u30fc\uac00-\ud7af"
_MARKS = "\u0300-\u036f\u0900-\u0963\u0981-\u0df3"  # vowel signs, which Python does not count as letters
_WORD = re.compile(rf"[{_UNSPACED}]+|(?:[^\W_{_UNSPACED}]+[{_MARKS}]*)+(?:\+\+|(?<=\b[cf])#)?")
_IS_UNSPACED, _IS_HAN = re.compile(f"[{_UNSPACED}]").match, re.compile(f"[{_HAN}]").match
_STOPWORDS = frozenset(STOPWORDS_EN)
_STEMMER = Stemmer.Stemmer("english")


def terms(text: str) -> list[str]:
    # Turkish has a dotted and a dotless i in each case, and folding alone would keep them apart.
    folded = unicodedata.normalize("NFKC", text).replace("İ", "i").replace("ı", "i").casefold()
    return [term for word in _WORD.findall(re.sub(r"['’]s\b", "", folded)) for term in _expand(word)]


@lru_cache(maxsize=100_000)
def _expand(word: str) -> tuple[str, ...]:
    if not _IS_UNSPACED(word):
        return () if word in _STOPWORDS else (_STEMMER.stemWord(word),)
    pairs = [word[start : start + 2] for start in range(len(word) - 1)]
    # A Chinese character can be a word by itself, and so can a Korean word's first syllable.
    return (*pairs, *(letter for place, letter in enumerate(word) if not place or _IS_HAN(letter)))
