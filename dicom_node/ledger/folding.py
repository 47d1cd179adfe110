"""This module folds text for searching, so that case, accents and apostrophes make no difference."""

import re
import unicodedata

from anyascii import anyascii


def folded_words(text: str) -> list[str]:
    """Split a name or a search into words of lower-case ASCII. Other scripts are transliterated."""
    in_ascii = anyascii(unicodedata.normalize("NFC", text).casefold()).lower()
    return re.sub(r"[\^=,]", " ", re.sub(r"['`]", "", in_ascii)).split()


def search_text(*values: str) -> str:
    """Return the text in which a search looks for its words."""
    return " ".join(folded_words(" ".join(values)))
