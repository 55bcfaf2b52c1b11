"""One downloaded group's documents, from which single sequences are tokenized."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from node.data.chats import Chat
from node.data.masks import as_document, is_target, masked
from node.data.passages import Passage
from node.data.tokens import Tokenizer, Tokens

_SPARE_TOKENS = 2
"""The last tokens of a stretch are not used, since it can end in the middle of a word."""
_MAX_STRETCHES = 64
"""How much text is tried for one sequence, in multiples of the usual amount."""


class GroupText:
    """The documents end to end, going round from the last to the first."""

    def __init__(self, documents: Sequence[str | Chat], tokenizer: Tokenizer, whole: bool) -> None:
        """`whole` says that all of a chat is learned, and not only the assistant's turns."""
        self.documents, self._tokenizer, self._whole = documents, tokenizer, whole
        sizes = (len(each) if isinstance(each, str) else each.characters for each in documents)
        self._starts = [0, *accumulate(sizes)]
        self.characters = self._starts[-1]

    def stretch(self, start: int, characters: int, length: int) -> tuple[Tokens, int]:
        """The tokens of at least so many characters from `start`, and the characters covered.

        A text is entered and left anywhere. A chat is entered at its beginning, or a whole number
        of sequences after that, and goes on to its end.
        """
        index = bisect_right(self._starts, start) - 1
        offset, covered, parts = start - self._starts[index], 0, [np.zeros(0, np.uint32)]
        while covered < min(characters, self.characters):
            document, size = self.documents[index], self._starts[index + 1] - self._starts[index]
            if isinstance(document, str):
                text = document[offset : offset + characters - covered]
                ends = offset + len(text) == size
                found = self._tokenizer.tokens([Passage(text, not offset, ends)])
                parts += (tokens for _, tokens in found)
                covered += len(text)
            else:
                tokens = self._chat(document)
                skipped = offset * len(tokens) // size // length * length
                parts.append(tokens[skipped:])
                covered += size - skipped * size // max(1, len(tokens))
            index, offset = (index + 1) % len(self.documents), 0
        return np.concatenate(parts), covered

    def _chat(self, chat: Chat) -> Tokens:
        """One that the template refuses gives no tokens, on every node alike."""
        try:
            return self._tokenizer.chat(chat, self._whole)
        except ValueError:
            return np.zeros(0, np.uint32)

    def sequence(self, start: int, usual: int, length: int) -> Tokens:
        """The first `length + 1` tokens from `start` that have something to learn.

        `usual` is how many characters that takes on average.
        """
        characters = usual + usual // 8 + 8
        while True:
            tokens, _ = self.stretch(start, characters, length)
            first = int(np.argmax(is_target(tokens[1:]))) if len(tokens) > 1 else 0
            # If a whole sequence is masked, move on until the first target is in the middle.
            tokens = tokens[first - length // 2 :] if first >= length else tokens
            enough = len(tokens) > length + _SPARE_TOKENS and is_target(tokens[1:]).any()
            if enough or characters >= min(self.characters, _MAX_STRETCHES * usual):
                break
            characters += characters // 2
        gap = as_document(masked(np.zeros(length + 1, np.uint32)))
        return np.concatenate([as_document(tokens), gap])[: length + 1]
