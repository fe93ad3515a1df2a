"""A treebank's splits: from files, the bundled sample, or Universal Dependencies by name."""

import re
import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from datamodules.formats.conllu import Sentence, read_conllu
from datamodules.splitting import SPLITS, TRANSFER, fill_missing_splits
from lightprobe_core.downloads import data_folders, fetch
from lightprobe_core.errors import UserError, each
from lightprobe_core.lines import check_unpacked_size, content_digest
from lightprobe_core.storage import atomic_write, cache_folder

RELEASE = "r2.16"
FILE_URL = "https://raw.githubusercontent.com/UniversalDependencies/{repository}/{release}/{file}"
ARCHIVE_URL = (
    "https://github.com/UniversalDependencies/{repository}/archive/refs/tags/{release}.zip"
)
SAMPLE_FOLDER = Path(__file__).parents[1] / "sample"

EWT_REPOSITORY = "UD_English-EWT"
EWT_SHA256 = {
    "train": "3fb78e2b55482c8ee00caa653af436c88c9e5bc9a73ce26e4ae3ddc79d2b7e7b",
    "dev": "531a54ff90d6ab12201c5a50c3e78e6ddac4de69abc4bce5d275d3cd29efe2b6",
    "test": "e266e515a0a7547657ed3d90d9ba46487d6bd251f27ad4269d4e8a427c8555cd",
}

# A short name gives the language's code, and the repository is named after the language.
_LANGUAGES = dict(
    pair.split(":")
    for pair in """
    af:Afrikaans ar:Arabic be:Belarusian bg:Bulgarian ca:Catalan cs:Czech cy:Welsh da:Danish
    de:German el:Greek en:English es:Spanish et:Estonian eu:Basque fa:Persian fi:Finnish fr:French
    ga:Irish gd:Scottish_Gaelic gl:Galician grc:Ancient_Greek he:Hebrew hi:Hindi hr:Croatian
    hu:Hungarian hy:Armenian id:Indonesian is:Icelandic it:Italian ja:Japanese ka:Georgian
    ko:Korean la:Latin lt:Lithuanian lv:Latvian lzh:Classical_Chinese mr:Marathi mt:Maltese
    nl:Dutch no:Norwegian pl:Polish pt:Portuguese ro:Romanian ru:Russian sa:Sanskrit sk:Slovak
    sl:Slovenian sr:Serbian sv:Swedish ta:Tamil te:Telugu th:Thai tr:Turkish ug:Uyghur
    uk:Ukrainian ur:Urdu vi:Vietnamese wo:Wolof zh:Chinese
    """.split()  # noqa: SIM905
)
# Large treebanks cut a split into parts, such as `cs_pdt-ud-train-ca.conllu`.
_FILE = re.compile(r"(\w+)-ud-(train|dev|test)(-[\w-]+)?\.conllu(\.gz)?")


@dataclass(frozen=True)
class Treebank:
    splits: dict[str, list[Sentence]]
    files: dict[str, str]
    """The SHA-256 of each file read, uncompressed."""
    notes: list[str]
    """What a reader of the results should know about this data."""


def load_treebank(
    name: str | None = None,
    *,
    train: str | Path | None = None,
    dev: str | Path | None = None,
    test: str | Path | None = None,
    transfer: Sequence[str] = (),
    limit: int | None = None,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Treebank:
    """Read a named treebank or CoNLL-U files. Paths win over the name, and `train` sets it aside.

    A missing dev or test split is cut from the training sentences with `seed`. `limit` keeps the
    first sentences of each split. Each name or file of `transfer` is a further test split.
    """
    given = zip(SPLITS, (train, dev, test), strict=True)
    paths = {split: [Path(path).expanduser()] for split, path in given if path is not None}
    further = {f"{TRANSFER}{other}": _transfer_files(other) for other in transfer}
    paths |= further
    named: dict[str, list[Path]] = {}
    if train is None:
        if name is None:
            raise UserError("There is no data: set data.name or data.train.")
        named = treebank_files(name)
        named = {split: files for split, files in named.items() if split not in paths}
    splits: dict[str, list[Sentence]] = {}
    digests = {}

    def read(file: tuple[str, Path]) -> None:
        split, path = file
        digest = digests[f"{split}/{path.name}"] = content_digest(path)
        is_named = split in named or (split in further and not _is_file(split[len(TRANSFER) :]))
        sentences = _sentences(path, "utf-8" if is_named else encoding, digest)
        splits.setdefault(split, []).extend(sentences)

    each(read, [(split, path) for split, files in (named | paths).items() for path in files])
    notes = _notes_on(name, named, digests) if name and named else []
    origin = next(splits[split][0].path for split in SPLITS if split in splits)
    notes += fill_missing_splits(splits, lambda sentence: sentence.words, origin, seed)
    limited = {split: splits[split][:limit] for split in (*SPLITS, *further)}
    return Treebank(limited, digests, notes)


@lru_cache(maxsize=6)
def _sentences(path: Path, encoding: str, digest: str) -> tuple[Sentence, ...]:
    """Each task and bank of a study reads the same files. By its digest, an edited one is new."""
    return tuple(read_conllu(path, encoding))


def _notes_on(name: str, named: dict[str, list[Path]], digests: dict[str, str]) -> list[str]:
    if name == "sample":
        return [
            "This is a demonstration on a small, model-labelled sample. For a real experiment, "
            "run: lightprobe train --config pos_distilgpt2"
        ]
    return [
        f"{path} differs from EWT {RELEASE}, to which {name} is pinned."
        for split, (path, *_) in named.items()
        if _is_ewt(name) and digests[f"{split}/{path.name}"] != EWT_SHA256[split]
    ]


def _transfer_files(name: str) -> list[Path]:
    """A file, or the test split of a named treebank."""
    if _is_file(name):
        return [Path(name).expanduser()]
    files = treebank_files(name)
    return files.get("test") or next(iter(files.values()))


def _is_file(name: str) -> bool:
    return bool(Path(name).suffix) or Path(name).expanduser().is_file()


def treebank_files(name: str) -> dict[str, list[Path]]:
    """The files of each split that the treebank has: `sample`, `en_ewt` or `UD_English-EWT`."""
    if name == "sample":
        return {split: [SAMPLE_FOLDER / f"{split}.conllu"] for split in SPLITS}
    if _is_ewt(name):
        return {split: [_ewt_file(split)] for split in SPLITS}
    # Files need not begin with the short name: some keep that of an earlier release.
    return _local_files(name) or _local_files(_repository(name)) or _download(name)


def _is_ewt(name: str) -> bool:
    return name.lower() in ("en_ewt", EWT_REPOSITORY.lower())


def _ewt_file(split: str) -> Path:
    file = f"en_ewt-ud-{split}.conllu"
    url = FILE_URL.format(repository=EWT_REPOSITORY, release=RELEASE, file=file)
    return fetch(f"ud/{EWT_REPOSITORY}/{file}", url, EWT_SHA256[split])


def _local_files(name: str) -> dict[str, list[Path]]:
    for folder in data_folders():
        # Keyed by part, so that a file and its `.gz` count once.
        parts: dict[str, dict[str, Path]] = {}
        for path in sorted(folder.glob("ud/UD_*/*.conllu*")):
            match = _FILE.fullmatch(path.name)
            if match and name.lower() in (match[1], path.parent.name.lower()):
                parts.setdefault(match[2], {}).setdefault(match[3], path)
        if parts:
            return {split: list(files.values()) for split, files in parts.items()}
    return {}


def _repository(name: str) -> str:
    if re.fullmatch(r"UD_\w+-\w+", name):
        return name
    match = re.fullmatch(r"([a-z]+)_([a-z0-9]+)", name)
    if match and match[1] in _LANGUAGES:
        # GitHub ignores case in a repository's name.
        return f"UD_{_LANGUAGES[match[1]]}-{match[2].upper()}"
    raise UserError(
        f"data.name: no treebank is known as {name!r}. Give `sample`, a short name such as "
        "fr_sequoia, or any repository of Universal Dependencies, such as "
        "UD_Old_French-PROFITEROLE. For a file of your own, set data.train."
    )


def _download(name: str) -> dict[str, list[Path]]:
    repository = _repository(name)
    url = ARCHIVE_URL.format(repository=repository, release=RELEASE)
    path = fetch(f"ud/{repository}.zip", url, None)
    folder = cache_folder() / "downloads" / "ud" / repository
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not _local_files(repository):
            shutil.rmtree(folder, ignore_errors=True)
            _unpack(path, folder, name)
    return _local_files(repository)


def _unpack(path: Path, folder: Path, name: str) -> None:
    try:
        with zipfile.ZipFile(path) as archive, atomic_write(folder) as partial:
            partial.mkdir()
            check_unpacked_size(
                path, max((info.file_size for info in archive.infolist()), default=0)
            )
            for member in map(Path, archive.namelist()):
                if len(member.parts) == 2 and _FILE.fullmatch(member.name):
                    (partial / member.name).write_bytes(archive.read(member.as_posix()))
            if not any(partial.iterdir()):
                raise UserError(f"{path} holds no CoNLL-U files of {name}.")
    except zipfile.BadZipFile as error:
        raise UserError(f"{path} is damaged ({error}). Delete it and run again.") from None
