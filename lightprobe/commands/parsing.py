"""A saved parser's trees for a file, as CoNLL-U."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from datamodules.formats.conllu import read_conllu
from lightprobe.config import registry
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.tasks.trees import Attachment, Parses
from lightprobe_core.errors import UserError
from lightprobe_core.lines import read_lines

Tokens = Sequence[tuple[str, int, bool]]
"""As `Sentence.tokens`."""


def parse_file(
    probe: SavedProbe, path: Path, *, encoding: str = "utf-8", by_lines: bool = False
) -> str:
    """A CoNLL-U file keeps its ids and tokens, so that it can be the gold file of a UD scorer.

    Any other file has a sentence on each line. No label of the input is copied.
    """
    task = registry.task_of(probe.config.task)
    if not isinstance(task.probe_target, Parses):
        raise UserError(f"--conllu needs a probe of task=parse, not of task={probe.config.task}.")
    tokens: list[Tokens]
    if ".conllu" in path.suffixes and not by_lines:
        sentences = read_conllu(path, encoding)
        texts = [sentence.text(probe.config.backbone.spacing) for sentence in sentences]
        ids, tokens = [own.id for own in sentences], [own.tokens for own in sentences]
    else:
        lines = {n: x.strip() for n, x in read_lines(path, encoding, "--encoding") if x.strip()}
        texts, ids = [*map(probe.words, lines.values())], [*map(str, lines)]
        tokens = [[(word, 1, True) for word in text.words] for text in texts]
    parts = ids, tokens, [text.words for text in texts], probe.label(texts)
    return "".join(f"{line}\n" for own in zip(*parts, strict=True) for line in _block(*own))


def _block(
    name: str, tokens: Tokens, words: Sequence[str], tree: Sequence[Attachment]
) -> Iterator[str]:
    yield f"# sent_id = {name}"
    yield "# text = " + "".join(token + " " * space for token, _, space in tokens).rstrip()
    done = 0
    for token, count, space in tokens:
        misc = "_" if space else "SpaceAfter=No"
        if count > 1:
            yield "\t".join([f"{done + 1}-{done + count}", token, *"_" * 7, misc])
        for word in range(done, done + count):
            head, relation = tree[word]
            own = "_" if count > 1 else misc
            yield "\t".join([str(word + 1), words[word], *"_" * 4, str(head), relation, "_", own])
        done += count
    yield ""
