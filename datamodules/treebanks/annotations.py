"""What a treebank says of each word, as labels."""

from collections.abc import Callable, Sequence

from datamodules.formats.conllu import Sentence

UNLABELLED = "_"

Annotation = Callable[[Sentence], Sequence[str]]
"""One label for each word of a sentence. `_` leaves a word out."""


def feature(name: str) -> Annotation:
    """The value of one morphological feature, such as Number, on the words that have it."""
    return lambda sentence: [features_of(feats).get(name, UNLABELLED) for feats in sentence.feats]


def features_of(feats: str) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in feats.split("|") if "=" in pair)


def relations(sentence: Sentence) -> list[str]:
    """Universal relations, without subtypes. The root has no head, and so no label."""
    pairs = zip(sentence.heads, sentence.deprels, strict=True)
    return [UNLABELLED if head == "0" else deprel.partition(":")[0] for head, deprel in pairs]
