"""Replies under steering, as the terminal and the report both lay them out."""

from collections.abc import Sequence
from statistics import fmean

from lightprobe.store.result import Result, SteeredReply
from lightprobe.views.text import printable


def replies_by_prompt(result: Result) -> list[Sequence[SteeredReply]]:
    """For each prompt, its replies from the lowest strength to the highest, then the controls."""
    groups: list[list[SteeredReply]] = []
    for reply in result.interventions["steer"].replies if "steer" in result.interventions else ():
        if reply.strength == 0:  # Each prompt's begin with this one. Two chats may share a text.
            groups.append([])
        groups[-1].append(reply)
    return [sorted(group, key=lambda reply: (reply.control, reply.strength)) for group in groups]


def edits_of(result: Result) -> list[tuple[str, float]]:
    """In the order of a prompt's replies: each edit's name, and its mean cost in bits."""
    return [
        (_name(replies[0], result.classes), fmean(reply.kl_bits for reply in replies))
        for replies in zip(*replies_by_prompt(result), strict=True)
    ]


def _name(reply: SteeredReply, classes: Sequence[str]) -> str:
    if reply.strength == 0:
        return "no edit"
    towards = "random" if reply.control else f"towards {printable(classes[reply.strength > 0])}"
    return f"{towards}, {reply.strength:+g}"
