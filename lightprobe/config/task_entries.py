"""The built-in tasks, each with the config keys that it reads and the controls that it has."""

from dataclasses import replace

from lightprobe.config.entries import TaskEntry


def _keys(section: str, names: str) -> frozenset[str]:
    return frozenset(f"{section}.{name}" for name in names.split())


NETWORK_KEYS = _keys("probe", "hidden layers bottleneck dropout")
_FILES = _keys("data", "name train dev test transfer encoding max_unknown") | {"backbone.layer"}
_FLAGGING = _keys("data", "positive_class require_positive_class false_positive_rate")
_TREEBANK = _FILES | NETWORK_KEYS | _FLAGGING | {"backbone.spacing"}
_TREES = _TREEBANK - _FLAGGING - {"probe.bottleneck"} | {"probe.rank"}
_TABLE = _FILES | NETWORK_KEYS | _keys("data", "text_column label_column span_column label_type")
_TABLE |= _keys("data", "group_column split_column cross_validate folds") | _FLAGGING
_TABLE |= {"data.minimal_pair"}
_WORDS = _keys("data", "name words encoding")
_LEXICON = _WORDS | NETWORK_KEYS | _keys("data", "level folds run_folds group_folds max_unknown")
_LEXICON |= {"backbone.layer"}

TWINS = ("random", "random_above_embeddings")
_ALL_CONTROLS = ("word_type", "shuffle", *TWINS)
_SURFACE = {
    "scores": ["dibs"],
    "data.folds": 10,
    "probe.kind": "mlp",
    "probe.layers": 2,
    "trainer.batch_size": 256,
    "trainer.precision": "auto",
}
_HIRAOKA = "as in Hiraoka and Okazaki (2024)"


def _tagging(target: str, description: str, *required: str) -> TaskEntry:
    keys = _TREEBANK | _keys("data", " ".join(required))
    path = f"lightprobe.tasks.tagging:{target}"
    return TaskEntry(path, description, keys, _ALL_CONTROLS, required=required)


def _trees(target: str, what: str) -> TaskEntry:
    description = f"tree {what}, with the structural probe of Hewitt and Manning (2019)"
    path = f"lightprobe.tasks.trees:{target}"
    return TaskEntry(path, description, _TREES, TWINS, has_classes=False)


def _surface(target: str, description: str, own_keys: str = "") -> TaskEntry:
    keys = _LEXICON | _keys("data", own_keys)
    return TaskEntry(
        f"lightprobe.tasks.spelling:{target}", description, keys, ("shuffle", *TWINS), _SURFACE
    )


TASKS: dict[str, TaskEntry] = {
    "upos": _tagging("UposTask", "universal part-of-speech tags"),
    "xpos": _tagging("XposTask", "the treebank's own part-of-speech tags"),
    "deprel": _tagging("RelationTask", "dependency relations"),
    "feature": _tagging("FeatureTask", "a morphological feature", "feature"),
    "distance": _trees("DistanceTask", "distances"),
    "depth": _trees("DepthTask", "depths"),
    "parse": TaskEntry(
        "lightprobe.tasks.trees:ParseTask",
        "labelled dependency trees, as in DepProbe (Müller-Eberstein et al. 2022)",
        _TREES,
        TWINS,
        has_classes=False,
    ),
    "label": TaskEntry(
        "lightprobe.tasks.table:TableTask",
        "the labels of a table",
        _TABLE | {"backbone.pooling", "text_only"} | _keys("data", "tokens generation_prompt"),
        _ALL_CONTROLS,
        required=["train"],
    ),
    "tag": TaskEntry(
        "lightprobe.tasks.tagging:TagTask",
        "a tag for each word",
        _TREEBANK - {"backbone.spacing"} | _keys("data", "text_column label_column"),
        _ALL_CONTROLS,
        # The config `table` asks for text_only. Here the look-up baseline is what the text gives.
        defaults={"headline": "auto", "text_only": True},
        required=["train"],
    ),
    "length": replace(_surface("LengthTask", f"token length, {_HIRAOKA}"), has_classes=False),
    "substring": _surface(
        "SubstringTask",
        f"substrings, {_HIRAOKA}",
        "negatives max_train_pairs max_test_pairs",
    ),
    "character": _surface(
        "CharacterTask", f"the character at each position, {_HIRAOKA}", "positions"
    ),
    "presence": _surface(
        "PresenceTask",
        "the presence of each letter, as in Kaushal and Mahowald (2022)",
        "letters",
    ),
    "length_prompt": TaskEntry(
        "lightprobe.tasks.length_prompt:LengthPromptTask",
        f"word length by prompting, {_HIRAOKA}",
        _WORDS | {"prompt"},
        TWINS,
        defaults={"scores": [], "data.limit": 1000},
        trains=False,
    ),
}
