"""A task of your own: does a word's head lie to its left or to its right?

lightprobe train --config pos_lstm plugins=examples/head_side_task.py task=head_side
"""

from datamodules import Sentence
from lightprobe import TaggingTask, register_task


class HeadSideTask(TaggingTask):
    def tags(self, sentence: Sentence) -> list[str]:
        heads = enumerate(map(int, sentence.heads), start=1)
        return ["_" if head == 0 else "left" if head < word else "right" for word, head in heads]


register_task("head_side", HeadSideTask)
